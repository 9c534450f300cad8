"""The trainer's client for the rollout API."""

import json
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from pydantic import BaseModel

from envlib.clients.http import FAILURES, rollout_api
from envlib.runtime.errors import DistaffError, Unreachable, first_line
from envlib.types import protocol
from envlib.types.batch_stream import STREAM_TYPE, SerializedBatch, read_stream
from trainer.signals import waiting

log = logging.getLogger("distaff")

T = TypeVar("T")

LOG_SECONDS = 30
COMMIT_SECONDS = 30
Meanwhile = Callable[[], None] | None
"""A callback that runs between two long polls."""


class RolloutClient:
    """Leases batches from the rollout API, and reports weight versions and checkpoints to it.

    A call waits up to `wait_timeout` seconds for the API to answer. A stop signal interrupts that wait.
    """

    def __init__(self, url: str, wait_timeout: float) -> None:
        self._api = rollout_api(url, wait_timeout)
        self._api.accept(STREAM_TYPE)

    def status(self) -> protocol.Status:
        return protocol.Status.model_validate_json(self._call("/v1/status").content)

    def register(self, info: protocol.TrainerInfo) -> None:
        self._call("/v1/trainer", info)

    def published(self, version: int, evaluate: bool, evaluation_step: int | None = None) -> None:
        """Announce that the servers hold `version`, and whether the environments should evaluate.

        `evaluation_step` names an evaluation that began under an earlier version.
        """
        body = protocol.Published(version=version, evaluate=evaluate, evaluation_step=evaluation_step)
        self._call("/v1/trainer/published", body)

    def lease(self, step: int, meanwhile: Meanwhile = None) -> protocol.Batch:
        """Like `lease_serialized`, but with the per-token fields as lists."""
        return self.lease_serialized(step, meanwhile).to_batch()

    def lease_serialized(self, step: int, meanwhile: Meanwhile = None) -> SerializedBatch:
        """Wait for the batch of `step`, and return it in its wire format."""
        return self._poll("/v1/trainer/lease", step, meanwhile, _read_batch)

    def evaluation(self, step: int, meanwhile: Meanwhile = None) -> dict[str, float]:
        """Wait for every environment's evaluation of `step`, and return the metrics."""
        body = self._poll("/v1/trainer/evaluations", step, meanwhile, httpx.Response.read)
        results = protocol.Evaluations.model_validate_json(body).results
        return {f"eval/{item.env}/{name}": value for item in results for name, value in item.metrics.items()}

    def commit(self, step: int, oldest: int | None = None) -> None:
        """Report a checkpoint, in one attempt. If that fails, the next commit or registration covers it."""
        try:
            self._api.once("/v1/trainer/commit", protocol.Commit(step=step, oldest=oldest), COMMIT_SECONDS)
        except FAILURES as error:
            log.info("the rollout API could not be told of checkpoint %d yet: %s", step, first_line(error))

    def finish(self, reason: str, step: int = 0) -> None:
        """End the run. `step` is the last step that a checkpoint covers."""
        self._call("/v1/trainer/commit", protocol.Commit(step=step))
        self._call("/v1/trainer/finish", protocol.Finish(reason=reason))

    def _call(self, path: str, body: BaseModel | None = None) -> httpx.Response:
        with waiting():
            return self._api.call(path, body)

    def _poll(self, path: str, step: int, meanwhile: Meanwhile, read: Callable[[httpx.Response], T]) -> T:
        """Poll until the result is ready. Log the wait for a slow environment, and raise for a silent one."""
        began, logged_at = time.monotonic(), -float("inf")

        def read_unless_waiting(response: httpx.Response) -> T | protocol.Waiting:
            is_stream = response.headers["content-type"] == STREAM_TYPE
            if is_stream or "waiting_for" not in json.loads(response.read()):
                return read(response)
            return protocol.Waiting.model_validate_json(response.content)

        while True:
            with waiting():
                state = self._api.fetch(path, protocol.Step(step=step), read_unless_waiting)
            if not isinstance(state, protocol.Waiting):
                return state
            if state.silent_seconds > self._api.wait_timeout:
                raise Unreachable(
                    f"step {step} waits for {state.waiting_for}, and has heard nothing for "
                    f"{state.silent_seconds:.0f} s. Start the environment, and then run this command again"
                )
            if time.monotonic() - logged_at > LOG_SECONDS:
                # `distaff run` repeats only warnings, and a long silence deserves one.
                level = logging.WARNING if state.silent_seconds > LOG_SECONDS else logging.INFO
                logged_at = time.monotonic()
                waited = logged_at - began
                log.log(level, "step %d waits for %s (%.0f s so far)", step, state.waiting_for, waited)
            if meanwhile:
                meanwhile()


def _read_batch(response: httpx.Response) -> SerializedBatch:
    if response.headers["content-type"] != STREAM_TYPE:
        raise DistaffError("the rollout API runs an older Distaff than the trainer. Upgrade and restart it")
    try:
        return read_stream(response.iter_bytes())
    except EOFError as error:
        raise httpx.RemoteProtocolError(str(error)) from None  # a transient error, so `fetch` retries
