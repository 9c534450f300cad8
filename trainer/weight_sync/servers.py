"""The trainer's control client for its inference servers, which uses vLLM's control routes."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from threading import Thread
from typing import Any, TypeVar

import httpx
import torch

from envlib.clients import http
from envlib.clients.completions import parse_prompt_logprobs, prompt_logprobs_request
from envlib.clients.http import FAILURES, START_SECONDS, HTTPStatusError
from envlib.clients.served_model import ServedModel, find_model
from envlib.config import APIServerConfig, RunConfig
from envlib.config.loading import validate
from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.memory_lock import MemoryLock
from envlib.runtime.redaction import run_token
from envlib.types.weight_version import FAILED, UNSET, UPDATING, WeightVersion
from modellib.heap import release_free_memory
from trainer.signals import waiting
from trainer.weight_sync.vllm_flags import SUPPORTED

log = logging.getLogger("distaff")

T = TypeVar("T")

BUSY_SECONDS = 120
"""The timeout for reading the weight version of a server that is in service."""
IDLE_SECONDS = 2
"""The same timeout for a server that is out of service. It has no work, so it answers at once if it is up."""
MAX_ATTEMPTS = 3
FRESH_SECONDS = 1
"""No server closes a connection that has been idle for less than this."""

# These routes are safe to send twice. The routes that load weights are not.
_IDEMPOTENT = {
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/reset_prefix_cache",
    "/update_weight_version",
    "/tokenize",
    "/v1/completions",
}


class ServerHandle:
    """Controls one inference server: pauses it, updates its weights, and tracks whether it is in service.

    A call survives the loss of an idle connection. Any other failure is raised, for `ServerGroup` or
    `Publisher` to handle.
    """

    def __init__(self, url: str, config: RunConfig, access: APIServerConfig) -> None:
        key = access.api_key.get_secret_value() if access.api_key else run_token()
        self.url = url
        self._partial_rollouts, self._completion_timeout = config.partial_rollouts, access.timeout
        self.service = http.inference_server(url, config.wait_timeout, config.wait_timeout, key)
        self.version: WeightVersion | None = None
        """The version that this trainer has sent and verified. `None` while the server is out of service."""
        self.model: ServedModel | None = None
        """`None` until the server has been inspected since it last started."""
        self.info: dict[str, Any] = {}
        self.vllm_version = ""
        """The release that a vLLM reports at `/version`."""
        self.last_error: Exception | None = None
        self.quarantined = False
        self._answered_at = -float("inf")

    @property
    def is_vllm(self) -> bool:
        return self.model is not None and self.model.owner == "vllm"

    def setting(self, path: str) -> Any:
        """A value from the server's `/server_info`, such as `vllm_config.model_config.dtype`, or `None`."""
        value: Any = self.info
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get(self, path: str, timeout: float | None = None) -> httpx.Response:
        return self._send(path, None, timeout, MAX_ATTEMPTS)

    def post(
        self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None
    ) -> httpx.Response:
        """POST to a control route. A non-idempotent call is sent once, on a recently used connection."""
        if path.partition("?")[0] in _IDEMPOTENT:
            return self._send(path, body or {}, timeout, MAX_ATTEMPTS)
        if time.monotonic() - self._answered_at > FRESH_SECONDS:
            with contextlib.suppress(HTTPStatusError):
                self.get("/health")
        return self._send(path, body or {}, timeout, 1)

    def _send(
        self, path: str, body: dict[str, Any] | None, timeout: float | None, max_attempts: int
    ) -> httpx.Response:
        attempt = partial(self.service.once, path, body, timeout)
        response = http.retry([(attempt, http.on_lost_connection(max_attempts))])
        self._answered_at = time.monotonic()
        return response

    def read_version(self) -> str:
        try:
            response = self.get("/weight_info", timeout=BUSY_SECONDS if self.version else IDLE_SECONDS)
            return str(response.json()["weight_version"])
        except (HTTPStatusError, ValueError, LookupError, TypeError) as error:
            if isinstance(error, HTTPStatusError) and error.status not in (404, 405):
                raise
            raise DistaffError(
                f"{self.url} has no /weight_info, so it cannot take weights. Start {SUPPORTED} with "
                "VLLM_SERVER_DEV_MODE=1 in its environment, or use `distaff infer`"
            ) from None

    def set_version(self, version: WeightVersion | str) -> None:
        self.post("/update_weight_version", {"new_version": str(version)})

    def describe(self) -> None:
        """Fetch the server's settings, model and vLLM release into `info`, `model` and `vllm_version`."""
        self.info, self.vllm_version = {}, ""
        with contextlib.suppress(HTTPStatusError):
            self.info = self.get("/server_info?config_format=json").json()
        self.model = find_model(self.get("/v1/models").json(), None, self.url)
        if self.is_vllm:
            with contextlib.suppress(HTTPStatusError, ValueError, LookupError, TypeError):
                self.vllm_version = str(self.get("/version").json()["version"])

    def update_weights(self, load: Callable[[], None], may_abort: bool = True) -> None:
        """Pause the server, call `load`, clear the prefix cache, and resume.

        Afterwards the server reports no numeric version, so clients send it nothing until `set_version`.
        With `may_abort=False`, requests in flight finish first. An Atropos environment needs that, because
        it would score an aborted completion as if it were complete.
        """
        queues_requests = self.is_vllm and not may_abort
        if may_abort and (self._partial_rollouts or self.version is None):
            self.post("/pause?mode=abort")
        elif queues_requests:
            # From vLLM 0.33, `/pause?mode=wait` rejects new requests with 503, which an Atropos environment
            # does not retry. A level 0 sleep also drains, but it queues new requests, as `mode=keep` does.
            self.post("/sleep?level=0&mode=wait", timeout=self._completion_timeout)
            self.post("/pause?mode=keep")
        else:
            self.post("/pause?mode=wait", timeout=self._completion_timeout)
        # Clients wait for a server that is updating its weights, but skip one that has not joined yet.
        self.set_version(UPDATING if self.version else UNSET)
        load()
        if may_abort:  # abort requests that arrived during the load, so that none runs on unverified weights
            self.post("/pause?mode=abort")
        if not self.post("/reset_prefix_cache?reset_running_requests=true").json().get("success", True):
            raise self.service.status_error("it could not clear its prefix cache", 500)
        self.post("/wake_up?tags=scheduling" if queues_requests else "/resume")

    def prompt_logprobs(self, tokens: list[int], version: WeightVersion) -> list[float]:
        """The log-probabilities of every token after the first."""
        try:
            body = self._post_completion(prompt_logprobs_request([tokens]), version)
            (logprobs,) = parse_prompt_logprobs(body, [tokens])
            return [logprobs[position][tokens[position]] for position in range(1, len(tokens))]
        except (LookupError, TypeError, ValueError):
            raise self.service.status_error("it does not echo a prompt's log-probabilities", 500) from None

    def is_float32(self) -> bool:
        return self.setting("vllm_config.model_config.dtype") == "torch.float32"

    def complete(self, request: dict[str, Any], version: WeightVersion) -> dict[str, Any]:
        """Send a completion request to the model or adapter of this version, and return the first choice."""
        return self._post_completion(request, version)["choices"][0]

    def _post_completion(self, request: dict[str, Any], version: WeightVersion) -> Any:
        assert self.model
        return self.post("/v1/completions", request | {"model": version.adapter or self.model.name}).json()

    def mark_unreachable(self, error: Exception) -> None:
        """Take the server out of service and forget its model, since it may come back as another process."""
        if self.version:
            log.warning("%s is lost (%s). It gets the weights when it returns", self.url, first_line(error))
        self.version, self.model, self.last_error, self.quarantined = None, None, error, False

    def quarantine(self, reason: str) -> None:
        """Take the server out of service until it restarts.

        Its weights are unknown, and a further request may crash it.
        """
        self.version, self.model, self.quarantined = None, None, True
        self.last_error = self.service.status_error(f"it waits to be restarted, since {reason}", 503)
        with contextlib.suppress(*FAILURES):
            self.set_version(FAILED)
            self.post("/pause?mode=abort")


class ServerGroup:
    """All the inference servers of a run. It tracks which are up, and shares device memory with them."""

    def __init__(self, config: RunConfig, supervised: bool = False) -> None:
        self.supervised = supervised
        """Whether `distaff run` restarts a server whose weight version reads `FAILED`."""
        self.access = validate(APIServerConfig, config.openai, "openai.")
        self.all = [ServerHandle(url, config, self.access) for url in config.inference_urls]
        self._began, self._absent = time.monotonic(), set(self.all)
        self._config, self._memory_lock = config, MemoryLock([])

    def claim_memory(self, device: torch.device) -> None:
        """Lock the trainer's devices. Call this before the trainer allocates anything on `device`.

        From then on, a server that shares a device with the trainer can start only while the trainer is in
        `read_versions`, which is between two steps.
        """
        config = self._config
        if device.type == "cuda":
            if config.inference.backend == "vllm" or not self.supervised:  # a running server may be a vLLM
                self.wait()
            self._memory_lock = MemoryLock(f"cuda:{gpu}" for gpu in config.trainer.gpus())
        elif config.inference.colocate:
            self._memory_lock = MemoryLock(["cpu"])
        with waiting():
            self._memory_lock.acquire()

    def serving(self) -> list[ServerHandle]:
        return [server for server in self.all if server.version]

    def read_versions(self) -> dict[ServerHandle, str]:
        """The weight version of each server that answers and has not failed. The others leave service."""
        self._let_servers_start()
        versions = {}
        for server, future in in_parallel(ServerHandle.read_version, self.all):
            try:
                text = future.result()
            except (*FAILURES, DistaffError) as error:
                if not isinstance(error, FAILURES) and self._absent >= set(self.all):
                    raise
                server.mark_unreachable(error)
                continue
            self._absent.discard(server)
            if text == FAILED:
                if not server.quarantined:
                    server.quarantine("it failed an earlier weight update")
                continue
            if server.version and text != str(server.version):
                reason = f"its weight version changed to '{text}', so it was restarted or is shared"
                server.mark_unreachable(DistaffError(reason))
            versions[server], server.quarantined = text, False
        if versions and time.monotonic() - self._began > START_SECONDS:
            while self._absent:
                absent = self._absent.pop()
                log.warning("%s has not joined (%s). Training without it", absent.url, absent.last_error)
        return versions

    def wait(self) -> None:
        """Wait until one healthy server answers, and then up to `START_SECONDS` for the others to start."""
        began = time.monotonic()
        while not self.read_versions():
            self._began = time.monotonic()
            self.back_off(began)
        if self._absent:
            log.info("waiting for %s to start", ", ".join(sorted(server.url for server in self._absent)))
        while self._absent and time.monotonic() - self._began <= START_SECONDS:
            with waiting():
                time.sleep(http.START_POLL_SECONDS)
            self.read_versions()

    def _let_servers_start(self) -> None:
        """If a starting server is waiting for the trainer's device, lend it the lock until it is up."""
        if not self._memory_lock.is_wanted():
            return
        log.info("the trainer pauses while an inference server starts on its device")
        torch.cuda.empty_cache()
        release_free_memory()
        self._memory_lock.release()
        with waiting():
            self._memory_lock.acquire()

    def back_off(self, began: float) -> None:
        """Sleep before the next attempt to reach a server. Log the wait, and raise after `wait_timeout`."""
        first = self.all[0]
        error = first.last_error or first.service.status_error("it has no weights", 503)
        with waiting():
            time.sleep(first.service.log_and_back_off(error, began))


def in_background(action: Callable[[], T]) -> Future[T]:
    """Run `action` on a daemon thread, so that a hung server cannot keep the trainer from exiting."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(action())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result


def in_parallel(
    action: Callable[[ServerHandle], T], servers: Sequence[ServerHandle]
) -> Iterator[tuple[ServerHandle, Future[T]]]:
    """Start `action` for every server at once, and yield each server with its future once that is done."""

    def watched_action(server: ServerHandle) -> T:
        with heartbeat.watched():
            return action(server)

    futures = [in_background(partial(watched_action, server)) for server in servers]
    for server, future in zip(servers, futures, strict=True):
        with heartbeat.idle():
            wait([future])
        yield server, future
