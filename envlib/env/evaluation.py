"""Running each held-out task once, greedily, and saving the predictions as they arrive."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from envlib.env.health import check_errors
from envlib.runtime.errors import DistaffError
from envlib.runtime.progress import progress_bar
from envlib.runtime.warn_once import warn_once
from envlib.storage.journal import Journal
from envlib.types.episode import Episode
from envlib.types.group import mean_metrics


def task_id(task: Any, index: int) -> Any:
    """Return a task's `id` key or attribute, or `index` if it has none."""
    value = task.get("id") if isinstance(task, Mapping) else getattr(task, "id", None)
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, str | int) else index


async def evaluate_tasks(
    title: str,
    tasks: Sequence[Any],
    run_episode: Callable[[Any, int], Awaitable[Episode]],
    max_error_share: float,
    journal: Journal | None,
    logged: bool,
) -> dict[str, float]:
    """Run the tasks concurrently, and return their mean reward and metrics.

    A task whose prediction is in the journal is skipped. Failed tasks are not saved, so they are run again.
    """
    scored = _saved_episodes(journal, tasks) if journal else {}
    errors: list[str] = []

    async def run_task(index: int, progress: Any) -> None:
        episode = await run_episode(tasks[index], index)
        if episode.error is not None:
            errors.append(episode.error)
            # The share of errors can only grow, so stop now instead of spending hours on the other tasks.
            check_errors("held-out tasks", len(tasks) - len(errors), errors, max_error_share)
        else:
            scored[index] = episode
            if journal:
                entry = {"id": task_id(tasks[index], index), "place": index}
                journal.add(entry | {"output": episode.output, "answer": episode.answer} | scores(episode))
        progress.update()

    with progress_bar(title, "tasks", len(tasks), len(scored), logged) as progress:
        try:
            async with asyncio.TaskGroup() as jobs:
                for index in sorted(set(range(len(tasks))) - scored.keys()):
                    jobs.create_task(run_task(index, progress))
        except* Exception as failures:
            raise failures.exceptions[0] from None
    if not scored:
        raise DistaffError(f"all {len(tasks)} held-out tasks failed. The first error: {errors[0]}")
    rewards = [episode.reward or 0.0 for episode in scored.values()]
    # If all rewards are equal, a standard error of 0 would claim a certainty that a sample cannot give.
    stderr = {"reward_stderr": stdev(rewards) / len(rewards) ** 0.5} if len(set(rewards)) > 1 else {}
    metrics = mean_metrics(episode.metrics for episode in scored.values())
    for name in metrics.keys() & {"reward", "tasks", "errors"}:
        warn_once(f"the episodes' metric '{name}' is left out, because Distaff logs its own. Rename it")
    return metrics | {"reward": fmean(rewards)} | stderr | {"tasks": len(scored), "errors": len(errors)}


def scores(episode: Episode) -> dict[str, Any]:
    """Return a scored episode's reward and metrics, as plain numbers for JSON."""
    metrics = {name: float(value) for name, value in episode.metrics.items()}
    return {"reward": float(episode.reward or 0.0), "metrics": metrics}


def _saved_episodes(journal: Journal, tasks: Sequence[Any]) -> dict[int, Episode]:
    saved = {}
    for entry in journal.entries():
        try:
            if (index := entry["place"]) < len(tasks):
                saved[index] = Episode(reward=entry["reward"], metrics=entry["metrics"])
                # The first release saved the index in place of an id that was a NumPy integer.
                if entry["id"] not in (task_id(tasks[index], index), index):
                    raise DistaffError(f"{journal.path} has predictions for other tasks. Name another file")
        except (LookupError, TypeError, ValueError):
            raise DistaffError(f"{journal.path}: invalid prediction {entry!s:.60}. Delete its line") from None
    return saved
