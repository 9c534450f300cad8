"""Explaining how a run ended: whether the model learned its tasks, stalled, or collapsed."""

import logging
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

from envlib.types.group import all_equal
from envlib.types.protocol import Outcome

log = logging.getLogger("distaff")

WINDOWS = (3, 10, 30)
"""The numbers of steps that rewards are averaged over. Short windows show a large fall early, and long ones
show a small fall through the noise."""
SMALLEST_FALL = 0.1
"""A fall counts only if it exceeds this share of the distance from the worst step to the best episode."""
LEARNED, PROGRESSED = 0.95, 0.5
"""Shares of the way from the first step's reward to the best episode's. Tasks are learned if every group has
come the first share of that way, and a run that ends early has failed unless its mean has come the second."""
FALL_ADVICE = "A lower trainer.learning_rate or a higher trainer.kl_coef may prevent such a collapse."
STALL_ADVICE = "Check the reward, change the tasks' difficulty, or raise trainer.max_tasks_per_step."


@dataclass(frozen=True)
class StopReason:
    """Why a run ended, as a message for the user, and whether that counts as a failure."""

    reason: str
    failed: bool = False


class Level(NamedTuple):
    """The mean reward of `steps` consecutive steps that end at `last_step`, and its standard error."""

    mean: float
    stderr: float
    last_step: int
    steps: int = 1


class RewardCurve:
    """One environment's training reward so far. Adding a step takes constant time and memory.

    Attributes:
        first: The mean reward of the first step, or `None` before there is one.
        highest: The highest reward of any episode.
    """

    def __init__(self) -> None:
        self.first: float | None = None
        self.highest, self._lowest_mean = -math.inf, math.inf
        self._recent: deque[Level] = deque(maxlen=max(WINDOWS))
        self._best: dict[int, Level] = {}
        self._steps = 0
        self._reversals = 0.0
        """The sum of the products of two successive changes in the mean that went in opposite directions."""

    def add(self, level: Level, highest: float) -> None:
        """Add one step, with the reward of its best episode."""
        if len(self._recent) >= 2:
            before, last = self._recent[-2].mean, self._recent[-1].mean
            self._reversals += max(0.0, (last - before) * (last - level.mean))
        if self.first is None:
            self.first = level.mean
        self._recent.append(level)
        self._steps += 1
        self.highest, self._lowest_mean = max(self.highest, highest), min(self._lowest_mean, level.mean)
        for window in self._windows():
            self._best[window.steps] = max(window, self._best.get(window.steps, window), key=_mean)

    def fall(self, final: Level | None = None) -> str | None:
        """Describe the fall from the best level to `final`, or to the latest steps, unless it is noise."""
        if not (levels := [final] if final else self._windows()):
            return None
        for best in self._best.values():
            for level in levels:
                # A long window still shows a fall from which the latest steps have recovered.
                recovered = levels[0].mean > (best.mean + level.mean) / 2
                if best.mean - level.mean > self._tolerance(best, level) and not recovered:
                    return (
                        f"fell from {best.mean:.2f}, its level by step {best.last_step}, to {level.mean:.2f}"
                    )
        return None

    def _windows(self) -> list[Level]:
        """Return the level of each window of the latest steps that is full, shortest first."""
        windows = (list(self._recent)[-size:] for size in WINDOWS if size <= len(self._recent))
        return [
            Level(
                fmean(map(_mean, steps)),
                math.hypot(*(step.stderr for step in steps)) / len(steps),
                steps[-1].last_step,
                len(steps),
            )
            for steps in windows
        ]

    def _tolerance(self, best: Level, level: Level) -> float:
        """Return the largest difference between two levels that is not a fall."""
        # A step of few tasks understates its noise, and older runs recorded none. The mean reversal is a
        # second estimate of a step's variance, to which a steady trend or a lasting jump adds little.
        step_variance = self._reversals / (self._steps - 2)
        stderr = max(
            math.hypot(best.stderr, level.stderr),
            math.sqrt(step_variance * (1 / best.steps + 1 / level.steps)),
        )
        # The best and the worst of n levels differ by about 2 sqrt(log n) standard errors by chance alone.
        chance = (1 + 2 * math.sqrt(math.log(self._steps))) * stderr
        return max(chance, SMALLEST_FALL * (self.highest - self._lowest_mean), 1e-9 * abs(best.mean))


class RewardHistory:
    """Follows the training reward of each environment, and warns when one falls.

    Args:
        lines: The lines of `metrics.jsonl` so far, so that a resumed run remembers its best level.
    """

    def __init__(self, lines: Iterable[dict[str, float]] = ()) -> None:
        self.curves: dict[str, RewardCurve] = defaultdict(RewardCurve)
        self._last_fallen: dict[str, float] = {}
        for line in lines:
            self._add(line)

    def record(self, line: dict[str, float]) -> None:
        """Add a step's line of metrics, and log a warning if it shows a new fall."""
        self._add(line)
        for env, fall in self.falls().items():
            if line["step"] - self._last_fallen.get(env, -math.inf) > max(WINDOWS):
                log.warning("step %d: %s %s", line["step"], fall, FALL_ADVICE)
            self._last_fallen[env] = line["step"]

    def falls(self) -> dict[str, str]:
        """Return a sentence for each environment whose reward has fallen and not recovered."""
        falls = {env: curve.fall() for env, curve in sorted(self.curves.items())}
        return {env: f"The reward of {env} {fall}." for env, fall in falls.items() if fall}

    def _add(self, line: dict[str, float]) -> None:
        for key, reward in line.items():
            if match := re.fullmatch(r"train/([^/]+)/reward", key):
                env = match[1]
                level = Level(reward, line.get(f"rewards/{env}/stderr", 0.0), int(line["step"]))
                self.curves[env].add(level, line.get(f"rewards/{env}/max", reward))


def explain_last_step(steps: int, history: RewardHistory) -> StopReason:
    """Say that all steps are done, and name each environment whose reward ended far below its best."""
    falls = list(history.falls().values())
    return StopReason(" ".join([f"All {steps} steps are done.", *falls, *([FALL_ADVICE] if falls else [])]))


def explain_empty_batch(
    outcomes: list[Outcome], first_reward: float | None, history: RewardHistory | None = None
) -> StopReason:
    """Say why all of a step's tasks were dropped.

    Rewards with no variance count as a success only if they have risen most of the way to the highest reward
    that was seen, and have not fallen from a better level. Each environment is judged by its own rewards.

    Args:
        outcomes: The tasks that the step tried.
        first_reward: The mean reward of the first step. It stands in for an environment that has no history.
        history: The rewards of the steps so far.
    """
    no_signal = [outcome for outcome in outcomes if outcome.dropped == "no_signal"]
    errors = [error for outcome in outcomes for error in outcome.errors]
    drop_counts = Counter(outcome.dropped for outcome in outcomes)
    causes = ", ".join(f"{count} {cause}" for cause, count in drop_counts.items())
    tried = f"{len(outcomes)} tasks in a row ({causes})"
    failures = [f"{len(errors)} episodes failed, the first with {errors[0]}"] if errors else []
    history = history or RewardHistory()
    if 2 * len(no_signal) < len(outcomes) or all(len(outcome.rewards) < 2 for outcome in no_signal):
        sentences = [f"{tried} gave no group to train on.", *history.falls().values(), *failures]
        return StopReason(" ".join(sentences), failed=True)
    rewards: dict[str, list[float]] = {outcome.env: [] for outcome in outcomes}
    for outcome in no_signal:
        rewards[outcome.env].append(fmean(outcome.rewards))
    highest = max([curve.highest for curve in history.curves.values()] + [max(o.rewards) for o in no_signal])
    verdicts = [
        _judge(env, rewards[env], history.curves.get(env, RewardCurve()), first_reward, highest)
        for env in sorted(rewards)
    ]
    verdicts += [_Verdict(fall, FALL_ADVICE) for env, fall in history.falls().items() if env not in rewards]
    advice = dict.fromkeys(verdict.advice for verdict in verdicts if verdict.advice)
    if not advice and not any(verdict.rose for verdict in verdicts):
        advice = {STALL_ADVICE: None}
    mean = fmean(reward for outcome in no_signal for reward in outcome.rewards)
    summary = f"{tried} had no variance in their rewards, at a mean of {mean:.2f}."
    sentences = [summary, *(verdict.sentence for verdict in verdicts), *advice, *failures]
    return StopReason(" ".join(sentences), failed=bool(advice))


class _Verdict(NamedTuple):
    """What became of one environment. It has `advice` if that makes the run a failure."""

    sentence: str
    advice: str | None = None
    rose: bool = False


def _judge(
    env: str, rewards: list[float], curve: RewardCurve, first: float | None, run_highest: float
) -> _Verdict:
    """Judge an environment by the rewards of its last groups, each of which has no variance."""
    if not rewards:
        return _Verdict(f"No task of {env} gave a usable group.", STALL_ADVICE)
    mean, highest = fmean(rewards), max(curve.highest, *rewards)
    first = first if curve.first is None else curve.first
    if fall := curve.fall(Level(mean, pstdev(rewards) / math.sqrt(len(rewards)), last_step=0)):
        return _Verdict(f"The reward of {env} {fall}.", FALL_ADVICE)
    if first is None or mean < first or all_equal([mean, first]):
        # An environment that has had the top reward from the start does not spoil the success of another.
        advice = None if min(rewards) >= run_highest else STALL_ADVICE
        change = "is at" if first is None else f"began at {first:.2f} and is at"
        return _Verdict(f"The reward of {env} {change} {mean:.2f}, with nothing to learn from.", advice)
    rise = f"The reward of {env} is at {mean:.2f}, up from {first:.2f}"
    if min(rewards) - first >= LEARNED * (highest - first):
        return _Verdict(f"{rise}, so the model has learned these tasks.", rose=True)
    advice = None if mean - first >= PROGRESSED * (highest - first) else STALL_ADVICE
    return _Verdict(
        f"{rise}, but has stalled below the {highest:.2f} of its best episodes.", advice, rose=True
    )


def _mean(level: Level) -> float:
    return level.mean
