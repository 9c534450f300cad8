"""Starts and restarts the inference servers of `distaff run`, and assigns ports to all of its servers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from distaff.launcher.restarts import RestartLimit
from distaff.launcher.startup import is_healthy
from distaff.launcher.supervisor import Child, Supervisor, encode_startup_payload
from distaff.launcher.vllm import find_python
from envlib.config import RunConfig, url_of
from envlib.runtime.errors import DistaffError
from envlib.types.weight_version import FAILED, WeightVersion
from server.http.app import listen

POLL_SECONDS = 1


class ManagedServers:
    """The inference servers that the launcher started, one for each of `urls`."""

    def __init__(self, supervisor: Supervisor, urls: list[str], restarts: RestartLimit) -> None:
        self._supervisor, self._urls, self._restarts = supervisor, urls, restarts
        self._children = {index: self._start(index) for index in range(len(urls))}
        self._any_served = False
        """Until some server has come up, an exit suggests a bad setting, which a restart cannot fix."""
        self._polled_at = 0.0

    def supervise(self, http: httpx.Client) -> None:
        """Restart any server that has died or failed a weight update. Raise if the run cannot continue."""
        poll_due = time.monotonic() - self._polled_at > POLL_SECONDS
        for index, child in list(self._children.items()):
            if child.process.poll() is not None:
                if child.process.returncode > 0 and not self._any_served:
                    raise child.exit_error()
                self._restart(index, child.exit_error())
            elif poll_due:
                version = _fetch_weight_version(http, self._urls[index])
                if version == FAILED:
                    reason = DistaffError(f"{child.name} failed a weight update. Its log is {child.log}")
                    self._restart(index, reason)
                self._any_served |= WeightVersion.parse(version) is not None
        if poll_due:
            self._polled_at = time.monotonic()

    def _restart(self, index: int, reason: DistaffError) -> None:
        child = self._children.pop(index)
        self._supervisor.stop(child)
        if self._restarts.allow(child.name, reason):
            self._children[index] = self._start(index)
        elif self._children:
            self._restarts.log(f"warning: {self._restarts.limit_error(reason)}. The other servers continue")
        else:
            raise self._restarts.limit_error(reason)

    def _start(self, index: int) -> Child:
        if len(self._urls) == 1:
            return self._supervisor.start("the inference server", "infer")
        return self._supervisor.start(f"inference server {index}", "infer", str(index))


@contextmanager
def running_servers(config: RunConfig, logs: Path) -> Iterator[None]:
    """Run the inference servers inside the block, without a trainer. `config` comes from `with_ports`."""
    with Supervisor(logs, encode_startup_payload(config, logs)) as supervisor:
        urls, deadline = config.inference_urls, time.monotonic() + config.wait_timeout
        servers = ManagedServers(supervisor, urls, RestartLimit(0, print))
        with httpx.Client(trust_env=False, timeout=1) as http:
            while not all(is_healthy(http, url) for url in urls) and time.monotonic() < deadline:
                servers.supervise(http)
                time.sleep(0.2)
        yield


def with_ports(config: RunConfig) -> RunConfig:
    """Return a copy of the config with a free port for the rollout API and each inference server.

    A port that is in use, or a missing vLLM, raises an error here, before any process starts.
    """
    resolved = config.model_copy(deep=True)
    if not config.inference.urls and config.inference.backend == "vllm":
        resolved.inference.vllm_python = find_python(config.inference.vllm_python)
    with ExitStack() as listeners:

        def reserve(port: int, host: str) -> int:
            return listeners.enter_context(listen(port, host)).getsockname()[1]

        api, inference = resolved.api, resolved.inference
        api.port, api.url = reserve(api.port or 0, api.host), None
        if not inference.urls:
            ports = [inference.port + n if inference.port else 0 for n in range(inference.servers)]
            inference.urls = [url_of(inference.host, reserve(port, inference.host)) for port in ports]
    return resolved


def _fetch_weight_version(http: httpx.Client, url: str) -> str | None:
    try:
        return http.get(f"{url}/weight_info", timeout=0.5).json()["weight_version"]
    except (httpx.TransportError, ValueError, KeyError):
        return None  # The server is still starting, or is busy with a long forward pass.
