"""Detecting that an environment's episodes keep failing, or that its rewards have no variance."""

import logging
from collections import Counter, deque
from collections.abc import Iterable

from envlib.runtime.errors import DistaffError
from envlib.runtime.terminal import printable
from envlib.types.group import ScoredDataGroup

log = logging.getLogger("distaff")

MIN_GROUPS = 16
"""The fewest groups from which the error rate is judged. A task's episodes tend to fail together."""
RECENT_GROUPS = 64
NO_SIGNAL_GROUPS = 16
"""How many consecutive groups with equal rewards cause the first warning."""


class HealthMonitor:
    """Stops a command when too many recent episodes fail, and warns when groups give no learning signal."""

    def __init__(self, name: str, max_error_share: float) -> None:
        self._name, self._max_error_share = name, max_error_share
        self._recent: deque[tuple[int, list[str]]] = deque(maxlen=RECENT_GROUPS)
        self._next_index = 0
        self._finished: dict[int, list[ScoredDataGroup]] = {}
        self._streak, self._streak_reward_sum = 0, 0.0
        self._warn_at = NO_SIGNAL_GROUPS
        self.needs_variance = True
        """False if the run has a teacher, which gives a signal even where all rewards are equal."""

    def observe(self, index: int, groups: list[ScoredDataGroup]) -> None:
        """Record the groups of the task that was started `index`-th.

        Tasks are checked in the order in which they started, because failures finish first and would
        otherwise seem to be the majority.
        """
        self._finished[index] = groups
        while self._next_index in self._finished:
            self._next_index += 1
            for group in self._finished.pop(self._next_index - 1):
                self._check(group)

    def _check(self, group: ScoredDataGroup) -> None:
        # An Atropos hook that returns None has chosen to skip, and has not failed.
        self._recent.append((len(group.rewards()), [e for e in group.errors if not e.startswith("Skipped:")]))
        if len(self._recent) >= MIN_GROUPS:
            errors = [error for _, failed in self._recent for error in failed]
            scored = sum(count for count, _ in self._recent)
            check_errors(f"recent episodes of {self._name}", scored, errors, self._max_error_share)
        if group.has_signal() or not self.needs_variance:
            self._streak, self._streak_reward_sum, self._warn_at = 0, 0.0, NO_SIGNAL_GROUPS
        elif group.scores:
            self._streak += 1
            self._streak_reward_sum += group.scores[0]
            if self._streak == self._warn_at:
                self._warn_at *= 4
                self._warn()

    def _warn(self) -> None:
        log.warning(
            "%d groups in a row of %s had no variance in their rewards (mean %.2f), so all advantages are 0. "
            "If the reward is low, read some completions with `process`, and try easier tasks, longer "
            "completions, another env.temperature or a larger env.group_size. If high, try harder tasks",
            self._streak,
            self._name,
            self._streak_reward_sum / self._streak,
        )


def check_errors(what: str, scored: int, errors: list[str], max_share: float) -> None:
    """Raise a `DistaffError` if the share of errors is above `max_share`. `what` names the things counted."""
    if len(errors) > max_share * (scored + len(errors)):
        raise DistaffError(
            f"{len(errors)} of {scored + len(errors)} {what} failed ({count_causes(errors)}), which is more "
            f"than env.max_error_share, {max_share:g}. The last error: {printable(errors[-1])}"
        )


def count_causes(errors: Iterable[str]) -> str:
    """Summarize errors by cause, as in "3 TimeoutError, 1 KeyError"."""
    causes = Counter(error.partition(":")[0] for error in errors)
    return ", ".join(f"{count} {printable(cause)}" for cause, count in causes.most_common())
