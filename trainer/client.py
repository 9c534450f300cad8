"""The trainer's side of the rollout API."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel

from envlib import protocol
from envlib.errors import Unreachable
from envlib.transport import rollout_api

log = logging.getLogger("distaff")

SAY_EVERY = 30
Reply = TypeVar("Reply", bound=BaseModel)
Meanwhile = Callable[[], None] | None
"""What to do between two long polls."""


class RolloutClient:
    def __init__(self, url: str, patience: float) -> None:
        self._api = rollout_api(url, patience)

    def status(self) -> protocol.Status:
        return protocol.Status.model_validate_json(self._api.call("/v1/status").content)

    def register(self, info: protocol.TrainerInfo) -> None:
        self._api.call("/v1/trainer", info)

    def published(self, version: int, evaluate: bool) -> None:
        self._api.call("/v1/trainer/published", protocol.Published(version=version, evaluate=evaluate))

    def lease(self, step: int, meanwhile: Meanwhile = None) -> protocol.Batch:
        return self._wait("/v1/trainer/lease", step, protocol.Batch, meanwhile)

    def evaluation(self, step: int, meanwhile: Meanwhile = None) -> dict[str, float]:
        results = self._wait("/v1/trainer/evaluations", step, protocol.Evaluations, meanwhile).results
        return {f"eval/{one.env}/{name}": value for one in results for name, value in one.metrics.items()}

    def commit(self, step: int) -> None:
        self._api.call("/v1/trainer/commit", protocol.Step(step=step))

    def finish(self, reason: str) -> None:
        self._api.call("/v1/trainer/finish", protocol.Finish(reason=reason))

    def _wait(self, path: str, step: int, reply: type[Reply], meanwhile: Meanwhile) -> Reply:
        """A slow environment is waited for, aloud. One that has gone silent ends the run."""
        said_at = -float("inf")
        while "waiting_for" in (body := self._api.call(path, protocol.Step(step=step)).json()):
            waiting = protocol.Waiting.model_validate(body)
            if waiting.silent_seconds > self._api.patience:
                raise Unreachable(
                    f"step {step} waits for {waiting.waiting_for}, and has heard nothing for "
                    f"{waiting.silent_seconds:.0f} s. Start the environment, and then this command again"
                )
            if time.monotonic() - said_at > SAY_EVERY:
                log.info("step %d waits for %s", step, waiting.waiting_for)
                said_at = time.monotonic()
            if meanwhile:
                meanwhile()
        return reply.model_validate(body)
