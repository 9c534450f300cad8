"""The `evaluate` command: run the held-out tasks, and print their metrics."""

import json
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from envlib.commands import Command
from envlib.commands.resume import ALLOW_CHANGES, journal_split
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import DistaffError
from envlib.storage.changes import ALLOW_FLAG
from envlib.storage.journal import FINGERPRINTS, Journal, open_journal

log = logging.getLogger("distaff")


async def evaluate(runner: EnvRunner, predictions: Path | None, allow_changes: bool = False) -> None:
    if predictions and runner.episodes.overrides("evaluate"):
        raise DistaffError(f"{runner.name} has its own `evaluate` hook, which does not support --predictions")
    if allow_changes and not predictions:
        raise DistaffError(f"{ALLOW_FLAG} resumes saved predictions, so it needs --predictions")
    with journal_split(runner, predictions, "evaluate", allow_changes):
        await runner.start(training=False)
    with open_predictions(runner, predictions, allow_changes) if predictions else nullcontext() as journal:
        runner.episodes.journal = journal
        metrics = await runner.evaluation()
    if not metrics:
        raise DistaffError(f"{runner.name} has no held-out tasks: see `tasks('eval')` and env.eval_tasks")
    if journal:
        log.info("the predictions are in %s", journal.path)
    print(json.dumps(metrics))


def open_predictions(runner: EnvRunner, path: Path, allow_changes: bool) -> AbstractContextManager[Journal]:
    """Open the predictions file, whose rewards are valid only for the tasks that earned them."""
    settings, env = runner.settings("evaluate"), runner.env
    evaluated = runner.inputs.of_tasks(env.cached_tasks("eval"), env.config.eval_tasks)
    settings[FINGERPRINTS]["data"] |= {"evaluated": evaluated, "tasks": {}}
    return open_journal(path, settings, allow_changes)


EVALUATE = Command(
    evaluate,
    "run the held-out tasks, and print the metrics as JSON",
    {
        "predictions": {"type": Path, "metavar": "FILE", "help": "Save outputs here, and resume from them."},
        **ALLOW_CHANGES,
    },
)
