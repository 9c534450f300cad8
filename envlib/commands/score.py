"""The `score` command: grade saved outputs, without sampling from a model."""

import asyncio
import json
import logging
import sys
from collections import defaultdict, deque
from functools import partial
from statistics import fmean
from typing import Any

from envlib.commands import Command
from envlib.data.record import Record
from envlib.data.sources import read_rows
from envlib.env.base import BaseEnv
from envlib.env.evaluation import scores, task_id
from envlib.env.health import check_errors, count_causes
from envlib.env.runner import EnvRunner
from envlib.env.timeouts import ThreadPerCall
from envlib.runtime.errors import DistaffError
from envlib.runtime.progress import progress_bar
from envlib.types.plain import plain_json

log = logging.getLogger("distaff")


async def score(runner: EnvRunner, predictions: str) -> None:
    """Print one line of JSON for each row of `predictions`, in the order of the rows."""
    env = runner.env
    if not runner.episodes.overrides("grade"):
        raise DistaffError(f"{type(env).__name__} needs an `async def grade(self, task, output)` to score")
    total = sum(1 for _ in read_rows(predictions, ("id", "output")))  # also rejects a bad file early
    asyncio.get_running_loop().set_default_executor(ThreadPerCall())
    await env.setup()
    tasks = defaultdict(list)
    for index, task in enumerate(env.all_tasks()):
        identifier = task_id(task, index)
        tasks[_id_key(identifier)].append((identifier, task))
    rewards: list[float] = []
    errors: list[str] = []
    jobs: deque[asyncio.Task[dict[str, Any]]] = deque()
    with progress_bar(runner.name, "rows", total) as progress:
        write = progress.write if sys.stdout.isatty() else partial(print, flush=True)
        for number, record in enumerate(read_rows(predictions, ("id", "output")), 1):
            jobs.append(asyncio.create_task(_score_row(env, tasks, record)))
            while len(jobs) >= (env.config.max_episodes if number < total else 1):
                line = await jobs.popleft()
                errors += [line["error"]] if "error" in line else []
                rewards += [line["reward"]] if "reward" in line else []
                write(json.dumps(line, default=plain_json))
                progress.update()
    mean = f"{len(rewards)} rows have mean reward {fmean(rewards):.4f}" if rewards else "no row was scored"
    log.info("%s%s", mean, f"; {len(errors)} failed ({count_causes(errors)})" if errors else "")
    # A bad row has been reported in its own line. Only the grader's failures can fail the command.
    grader_errors = [error for error in errors if not error.startswith("BadRow:")]
    check_errors("rows", len(rewards), grader_errors, env.config.max_error_share)


async def _score_row(env: BaseEnv, tasks: dict[str, list[tuple[Any, Any]]], record: Record) -> dict[str, Any]:
    row_id, output = record.fields.get("id"), record.fields.get("output")
    matches = tasks.get(_id_key(row_id), [])
    if len(matches) != 1:
        problem = f"{len(matches) or 'no'} tasks have the id {row_id!r:.60}"
        return {"id": row_id, "error": f"BadRow: {record.where}: {problem}"}
    identifier, task = matches[0]
    row_id = identifier if record.flat else row_id
    if not isinstance(output, str):
        return {"id": row_id, "error": f"BadRow: {record.where}: output must be text, but is {output!r:.40}"}
    episode = await env.episode_runner.grade(task, output)
    if episode.reward is None:
        return {"id": row_id, "error": episode.error}
    return {"id": row_id} | scores(episode)


def _id_key(identifier: Any) -> str:
    """Make 3, "3" and 3.0 the same id, since spreadsheets and data frames convert between them."""
    return str(identifier).strip().removesuffix(".0")


SCORE = Command(
    score,
    "grade saved outputs, without sampling from a model",
    {"predictions": {"required": True, "metavar": "FILE", "help": "Rows with an `id` and an `output`."}},
)
