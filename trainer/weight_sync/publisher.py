"""Weight updates: each inference server is paused, loaded with the new weights, and probed.

A server gets the new weight version, and with it new requests, only if its log-probabilities on the probe
text match the trainer's.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx
import torch

from envlib.clients.http import HTTPStatusError
from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import encode
from envlib.types.weight_version import WeightVersion
from trainer.learner import Learner
from trainer.weight_sync.filesystem import AdapterTransfer, FileTransfer, Transfer
from trainer.weight_sync.mismatch import PROBE, PROBE_TOKENS, ProbeCheck
from trainer.weight_sync.nccl import NcclTransfer, vllm_join
from trainer.weight_sync.preflight import check_sampling, check_settings
from trainer.weight_sync.servers import ServerGroup, ServerHandle, in_parallel

log = logging.getLogger("distaff")

T = TypeVar("T")

SHORT_PROMPT = 4
"""How many tokens of the probe are the prompt for `check_sampling`."""


class Publisher:
    """Keeps the inference servers on the trainer's current weights.

    Call `publish` after each optimizer step. Call `sync_servers` while waiting for a batch, so that servers
    that have restarted catch up. `folder` holds the weight files that are written to disk.
    """

    def __init__(
        self, config: RunConfig, servers: ServerGroup, learner: Learner, tokenizer: Any, folder: Path
    ) -> None:
        self._config, self._servers, self._learner, self._tokenizer = config, servers, learner, tokenizer
        self._probe = encode(tokenizer, PROBE)[:PROBE_TOKENS]
        self._probe_checks = {server: ProbeCheck(config.trainer) for server in servers.all}
        self._failures: Counter[ServerHandle] = Counter()
        self._version, self._started = WeightVersion(0), False
        self.fp32 = learner.dtype == torch.float32
        """Whether the trainer, and every server so far, computes in fp32."""
        self.may_abort = True
        """Whether every client can continue a completion that a weight update has aborted."""
        self.transfer: Transfer
        if config.inference.transfer == "nccl":
            self.transfer = NcclTransfer(learner, vllm_join(learner.world.device))
        elif config.trainer.lora_rank:
            self.transfer = AdapterTransfer(learner, folder)
        else:
            self.transfer = FileTransfer(learner, folder, servers.supervised and not config.inference.urls)

    def publish(self, version: int) -> dict[str, float]:
        """Send the current weights as `version`, and return the metrics of the update.

        This returns once at least one server holds the weights. The others catch up in `sync_servers`.
        """
        self._version, began = self.transfer.weight_version(version), time.monotonic()
        self.sync_servers()
        waiting_since = time.monotonic()
        while not (serving := self._servers.serving()):
            self._servers.back_off(waiting_since)
            self.sync_servers()
        self._started = True
        return {
            "inference/servers": len(serving),
            "inference/probe_gap": max(self._probe_checks[server].mismatch for server in serving),
            "time/publish": time.monotonic() - began,
        }

    def sync_servers(self) -> None:
        """Bring every server that answers up to date. The weights must be unchanged since `publish`."""
        version = self._version
        stale = [server for server in self._servers.read_versions() if server.version != version]
        joining = [server for server in stale if server.version is None]
        stale = self._preflight(stale, joining, self._check_settings)
        if not stale:
            return
        context = min(server.model.context or PROBE_TOKENS for server in stale if server.model)
        probe = self._probe[: context - 1]
        expected = self._learner.compute_logprobs(probe, 1, temperature=1.0)

        def update_weights(server: ServerHandle) -> list[float]:
            server.update_weights(lambda: self.transfer.load(server, version), self.may_abort)
            return server.prompt_logprobs(probe, version)

        with self.transfer.prepared(version, stale):
            results = self._run_on_each(update_weights, stale, "load the weights")
        passed = [server for server in results if self._passes_probe(server, results[server], expected)]
        passed = self._preflight(passed, joining, self._check_sampling)
        for server in self._run_on_each(lambda server: server.set_version(version), passed, "set a version"):
            server.version, server.last_error = version, None
            self._failures.pop(server, None)
            if server in joining:
                log.info("%s has passed its checks, and holds version %d", server.url, version.version)

    @contextmanager
    def servers_asleep(self) -> Iterator[None]:
        """Put colocated servers to sleep for the duration of the block, to free memory for the trainer."""
        colocated = self._servers.serving() if self._config.inference.colocate else []

        def sleep(server: ServerHandle) -> None:
            # Level 2 discards the weights, which are about to be replaced. It is unsafe on vLLM, which keeps
            # its buffers but wakes with uninitialized weights, and loses any that the trainer does not send.
            discard = isinstance(self.transfer, FileTransfer) and not server.is_vllm
            server.post(f"/sleep?level={2 if discard else 1}")

        asleep = self._run_on_each(sleep, colocated, "sleep")
        try:
            yield
        finally:
            if asleep:
                torch.cuda.empty_cache()
                self._run_on_each(lambda server: server.post("/wake_up"), list(asleep), "wake up")

    def _check_settings(self, server: ServerHandle) -> None:
        server.describe()
        check_settings(server, self._config, self._learner.model, self._tokenizer)
        if self._config.inference.colocate:
            server.post("/wake_up")  # an earlier trainer may have died during its step
        self.fp32 &= server.is_float32()

    def _check_sampling(self, server: ServerHandle) -> None:
        if not self._servers.access.retokenize:
            check_sampling(server, self._version, self._probe[:SHORT_PROMPT], self._learner)

    def _preflight(
        self, servers: list[ServerHandle], joining: list[ServerHandle], check: Callable[[ServerHandle], None]
    ) -> list[ServerHandle]:
        """Run `check` on those servers that are joining, and return `servers` without the ones that fail.

        A failed check stops a run from starting, but does not end a run that is under way.
        """
        passed = []
        for server in servers:
            try:
                if server in joining:
                    check(server)
                passed.append(server)
            except httpx.TransportError as error:
                server.mark_unreachable(error)
            except DistaffError as error:
                if not self._started:
                    needs_key = isinstance(error, HTTPStatusError) and error.status == 401
                    raise DistaffError(f"{error}. Set openai.api_key" if needs_key else str(error)) from None
                self._fail(server, "it failed its preflight checks", str(error))
        return passed

    def _passes_probe(self, server: ServerHandle, logprobs: list[float], expected: list[float]) -> bool:
        """Quarantine the server unless its log-probabilities of the probe match the trainer's."""
        if reason := self._probe_checks[server].failure_reason(logprobs, expected, self.fp32):
            self._fail(
                server,
                f"it holds other weights than the trainer after the weight update: {reason}",
                "It must be a fresh server of this model, loaded in 4 bits if the trainer's is. "
                "If only the server is quantized, raise trainer.max_logprob_gap",
            )
        return not reason

    def _run_on_each(
        self, action: Callable[[ServerHandle], T], servers: Sequence[ServerHandle], description: str
    ) -> dict[ServerHandle, T]:
        """Run `action` on all servers in parallel, and return the results. One that fails leaves service."""
        results, errors = {}, {}
        for server, future in in_parallel(action, servers):
            try:
                results[server] = future.result()
            except httpx.TransportError as error:
                server.mark_unreachable(error)
            except HTTPStatusError as error:
                errors[server] = error
        for server, status_error in errors.items():
            advice = "See the server's log. File transfers need it to see the run directory at the same path"
            detail = str(status_error).partition(" answered: ")[2]
            self._fail(server, f"it failed to {description} ({detail})", advice)
        return results

    def _fail(self, server: ServerHandle, reason: str, advice: str) -> None:
        """Quarantine a server, and raise if the run cannot continue.

        A run that has started continues if another server may still serve, or if the launcher will restart
        this one and no restart has failed to help yet.
        """
        server.quarantine(reason)
        self._failures[server] += 1
        version = self._version.version
        message = f"{server.url} gets no requests until it is restarted: at version {version} {reason}"
        unrecoverable = self._failures[server] > 1 or not self._servers.supervised
        if not self._started or (unrecoverable and all(other.quarantined for other in self._servers.all)):
            raise DistaffError(f"{message}. {advice}")
        log.warning("%s. %s", message, advice)
