"""Detects the children that are alive but make no progress, and ends them so that they are restarted."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from distaff.launcher.supervisor import Child, Supervisor
from envlib.clients.http import API_RESPONSE_SECONDS
from envlib.runtime.heartbeat import Sample


@dataclass
class _Seen:
    """The latest sample of a child, and for how long there has been no newer one."""

    sample: Sample
    silent_seconds: float = 0.0


class StallMonitor:
    """Reads the children's heartbeats. `envlib.runtime.heartbeat` says what counts as progress.

    `clock` gives the time in seconds.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        stall_timeout: float,
        wait_timeout: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._supervisor, self._timeout, self._clock = supervisor, stall_timeout, clock
        self._wait_timeout = wait_timeout
        self._seen: dict[Child, _Seen] = {}
        self._checked_at = clock()
        self._delayed_at: dict[str, float] = {}
        """When each child, by name, was last slow enough that another may give up waiting for it."""

    def check(self, ranks: Sequence[Child]) -> None:
        """Abort every child that has stalled. `ranks` are the trainer's, which wait for each other."""
        now, living = self._clock(), [c for c in self._supervisor.children if c.process.poll() is None]
        # The limit keeps a suspension of the whole run from counting as a stall.
        elapsed, self._checked_at = min(now - self._checked_at, self._timeout / 4), now
        self._seen = {child: self._observe(child, elapsed) for child in living}
        trainer = [child for child in living if child in ranks]
        for unit in filter(None, [trainer, *([child] for child in living if child not in trainer)]):
            stuck, seconds = self._without_progress(unit)
            if seconds > min(self._wait_timeout, API_RESPONSE_SECONDS) / 2:
                self._delayed_at |= {child.name: now for child in unit}
            if seconds > self._timeout:
                reason = f"made no progress for {self._timeout:g} s (stall_timeout)"
                self._supervisor.abort(unit, dict.fromkeys(stuck, reason))

    def excuses(self, child: Child) -> bool:
        """Whether a child exited only because it gave up waiting while another child made no progress."""
        since = max(child.started_at, self._clock() - self._wait_timeout)
        delayed = any(when > since for name, when in self._delayed_at.items() if name != child.name)
        return delayed and child.status.gave_up()

    def _observe(self, child: Child, elapsed: float) -> _Seen:
        sample, before = child.status.read_sample(), self._seen.get(child)
        silent = before is not None and sample.number == before.sample.number
        return _Seen(sample, before.silent_seconds + elapsed if before and silent else 0.0)

    def _without_progress(self, unit: list[Child]) -> tuple[list[Child], float]:
        """Return the members that hold up the unit, and for how many seconds they have.

        A frozen member always does. A member that stands still may be waiting in a collective for a peer
        with more work, so it counts only if no member is making progress.
        """
        frozen = max(unit, key=lambda child: self._seen[child].silent_seconds)
        busy = [child for child in unit if not self._seen[child].sample.idle]
        still = min((self._seen[child].sample.still_seconds for child in busy), default=0.0)
        silent = self._seen[frozen].silent_seconds
        return [frozen] if 2 * silent > still else busy, max(silent, still)
