"""Sampling the held-out tasks, computing their metrics, and saving the predictions as they arrive."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from envlib.env.health import check_errors
from envlib.env.transcripts import Transcripts
from envlib.runtime.errors import DistaffError
from envlib.runtime.progress import progress_bar
from envlib.runtime.warn_once import warn_once
from envlib.storage.journal import Journal
from envlib.types.episode import Episode
from envlib.types.group import mean_metrics
from envlib.types.plain import plain_reward

SAMPLE_STRIDE = 2**32
"""Sample s of the task with index i is the member `i + s * SAMPLE_STRIDE`, which decides its seed."""
SAMPLE_FORMAT = 3
"""The format of a prediction that is not a task's first sample, which an older release would take it for."""

ScoreGroup = Callable[[Any, list[Episode]], Awaitable[list[Episode]]]
Scored = dict[int, dict[int, Episode]]
"""The scored episodes by the index of their task, and then by the number of their sample."""


def task_id(task: Any, index: int) -> Any:
    """Return a task's `id` key or attribute, or `index` if it has none."""
    if isinstance(value := _raw_id(task), np.generic):
        value = value.item()
    return value if isinstance(value, str | int) else index


def _raw_id(task: Any) -> Any:
    return task.get("id") if isinstance(task, Mapping) else getattr(task, "id", None)


async def evaluate_tasks(
    title: str,
    tasks: Sequence[Any],
    run_episode: Callable[[Any, int], Awaitable[Episode]],
    max_error_share: float,
    journal: Journal | None,
    logged: bool,
    *,
    samples: int = 1,
    pass_reward: float = 1.0,
    score_group: ScoreGroup | None = None,
    transcripts: Transcripts | None = None,
) -> dict[str, float]:
    """Run each task `samples` times, concurrently, and return the metrics.

    A sample whose prediction is in the journal is skipped. Failed ones are not saved, so they are run again.
    `score_group` gets a task's episodes if one of them has neither a reward nor an error. `transcripts`
    gets the result of every episode.
    """
    scored = _saved_episodes(journal, tasks, samples) if journal else defaultdict(dict)
    errors: list[str] = []
    total, what = len(tasks) * samples, "held-out tasks" if samples == 1 else "held-out episodes"

    async def run_task(index: int, progress: Any) -> None:
        task, missing = tasks[index], [n for n in range(samples) if n not in scored[index]]
        episodes = await asyncio.gather(*(run_episode(task, index + n * SAMPLE_STRIDE) for n in missing))
        if score_group and any(episode.reward is None and episode.error is None for episode in episodes):
            episodes = await score_group(task, episodes)
        for number, episode in zip(missing, episodes, strict=True):
            if transcripts:
                transcripts.add_result(index, number, task_id(task, index), episode)
            if episode.error is not None:
                errors.append(episode.error)
                continue
            scored[index][number] = episode
            if journal:
                entry = {"id": task_id(task, index), "place": index}
                entry |= {"format": SAMPLE_FORMAT, "sample": number} if number else {}
                entry |= {"messages": episode.traces[-1].messages} if episode.traces else {}
                journal.add(entry | {"output": episode.output, "answer": episode.answer} | scores(episode))
        # The share of errors can only grow, so stop now instead of spending hours on the other tasks.
        check_errors(what, total - len(errors), errors, max_error_share)
        progress.update()

    pending = [index for index in range(len(tasks)) if len(scored[index]) < samples]
    with progress_bar(title, "tasks", len(tasks), len(tasks) - len(pending), logged) as progress:
        try:
            async with asyncio.TaskGroup() as jobs:
                for index in pending:
                    jobs.create_task(run_task(index, progress))
        except* Exception as failures:
            raise failures.exceptions[0] from None
    by_task = [list(episodes.values()) for episodes in scored.values() if episodes]
    if not by_task:
        raise DistaffError(f"all {total} {what} failed. The first error: {errors[0]}")
    return _metrics(by_task, samples, pass_reward, len(errors))


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the unbiased estimate of the chance that at least one of k samples passes.

    Chen et al. (2021), "Evaluating Large Language Models Trained on Code", arXiv:2107.03374.
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _metrics(by_task: list[list[Episode]], samples: int, pass_reward: float, errors: int) -> dict[str, float]:
    rewards = [[episode.total_reward() for episode in episodes] for episodes in by_task]
    own = {"reward": fmean(reward for task in rewards for reward in task)}
    own |= _stderr("reward_stderr", list(map(fmean, rewards)))
    counts = [(len(task), sum(reward >= pass_reward for reward in task)) for task in rewards]
    for k in sorted({samples, *(2**n for n in range(samples.bit_length()))}) if samples > 1 else []:
        # A failed episode is neither a pass nor a fail, so a task with fewer than k others has no estimate.
        if estimates := [pass_at_k(count, passed, k) for count, passed in counts if count >= k]:
            own |= {f"pass@{k}": fmean(estimates)} | _stderr(f"stderr_pass@{k}", estimates)
    own |= {"tasks": len(by_task), "errors": errors}
    metrics = mean_metrics(episode.metrics for episodes in by_task for episode in episodes)
    for name in metrics.keys() & own.keys():
        warn_once(f"the episodes' metric '{name}' is left out, because Distaff logs its own. Rename it")
    return metrics | own


def _stderr(name: str, values: list[float]) -> dict[str, float]:
    """The standard error over tasks. If all are equal, 0 would claim a certainty that no sample gives."""
    return {name: stdev(values) / len(values) ** 0.5} if len(set(values)) > 1 else {}


def scores(episode: Episode) -> dict[str, Any]:
    """Return a scored episode's reward and metrics, as plain numbers for JSON."""
    metrics = {name: float(value) for name, value in episode.metrics.items()}
    return {"reward": episode.total_reward(), "metrics": metrics}


def _saved_episodes(journal: Journal, tasks: Sequence[Any], samples: int) -> Scored:
    saved: Scored = defaultdict(dict)
    for entry in journal.entries():
        try:
            if (index := entry["place"]) < len(tasks) and (number := entry.get("sample", 0)) < samples:
                saved[index][number] = Episode(reward=plain_reward(entry["reward"]), metrics=entry["metrics"])
                # The first release saved the index in place of an id that was a NumPy integer.
                was_numpy = entry["id"] == index and isinstance(_raw_id(tasks[index]), np.generic)
                if entry["id"] != task_id(tasks[index], index) and not was_numpy:
                    raise DistaffError(f"{journal.path} has predictions for other tasks. Name another file")
        except (LookupError, TypeError, ValueError):
            raise DistaffError(f"{journal.path}: invalid prediction {entry!s:.60}. Delete its line") from None
    return saved
