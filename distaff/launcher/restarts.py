"""The limit on how often `distaff run` restarts each of its processes."""

from collections import Counter
from collections.abc import Callable

from envlib.runtime.errors import DistaffError


class RestartLimit:
    """Counts restarts by process name. `log` shows a message to the user."""

    def __init__(self, limit: int, log: Callable[[str], None]) -> None:
        self.log, self._limit = log, limit
        self._counts: Counter[str] = Counter()

    def allow(self, name: str, reason: DistaffError) -> bool:
        """Return whether the process may be restarted. If so, count the restart and log its reason."""
        if self._counts[name] >= self._limit:
            return False
        self._counts[name] += 1
        self.log(f"warning: {reason}\nRestarting {name} ({self._counts[name]} of {self._limit} restarts)")
        return True

    def refund(self, name: str, count: int) -> None:
        """Take back restarts whose cause has been removed."""
        self._counts[name] = max(0, self._counts[name] - count)

    def limit_error(self, reason: DistaffError) -> DistaffError:
        """Return the error to report for a process that has no restarts left."""
        if not self._limit:
            return reason
        return DistaffError(f"{reason}\nThe process has reached max_restarts ({self._limit})")
