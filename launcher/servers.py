"""The servers that `distaff run` owns. It restarts one that fails a swap, or that dies beside others."""

import time
from collections import Counter
from collections.abc import Callable

import httpx

from envlib.errors import DistaffError
from envlib.labels import FAILED, Label
from launcher.supervisor import Child, Supervisor

MAX_RESTARTS = 3
LOOK_SECONDS = 1


class Servers:
    def __init__(self, supervisor: Supervisor, urls: list[str], say: Callable[[str], None]) -> None:
        self._supervisor, self._urls, self._say = supervisor, urls, say
        self._children = {index: self._start(index) for index in range(len(urls))}
        self._restarts: Counter[int] = Counter()
        self._served = False
        """A death before any server has served points to a bad setting, which no restart cures."""
        self._looked_at = 0.0

    def owns(self, child: Child) -> bool:
        return child in self._children.values()

    def tend(self, http: httpx.Client) -> None:
        """Raises if the run cannot go on."""
        look = time.monotonic() - self._looked_at > LOOK_SECONDS
        for index, child in list(self._children.items()):
            if child.process.poll() is not None:
                if len(self._urls) == 1 or not self._served:
                    raise child.obituary()
                self._replace(index, child.obituary())
            elif look:
                text = _label(http, self._urls[index])
                if text == FAILED:
                    self._replace(index, DistaffError(f"{child.name} failed a swap. Its log is {child.log}"))
                self._served |= Label.parse(text) is not None
        if look:
            self._looked_at = time.monotonic()

    def _replace(self, index: int, reason: DistaffError) -> None:
        self._supervisor.stop(self._children.pop(index))
        self._restarts[index] += 1
        if self._restarts[index] <= MAX_RESTARTS:
            self._say(
                f"warning: {reason}\nIt is started again ({self._restarts[index]} of {MAX_RESTARTS} times)"
            )
            self._children[index] = self._start(index)
        elif self._children:
            self._say(
                f"warning: {reason}\nIt has been restarted {MAX_RESTARTS} times. The others go on alone"
            )
        else:
            raise reason

    def _start(self, index: int) -> Child:
        if len(self._urls) == 1:
            return self._supervisor.start("the inference server", "infer")
        return self._supervisor.start(f"inference server {index}", "infer", str(index))


def _label(http: httpx.Client, url: str) -> str | None:
    try:
        return http.get(f"{url}/weight_info", timeout=0.5).json()["weight_version"]
    except (httpx.TransportError, ValueError, KeyError):
        return None  # starting, or busy with a long pass
