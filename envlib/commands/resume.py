"""How an environment's commands resume a run or a journal: with its split, and only with the same inputs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from envlib.clients.http import Service
from envlib.config.resume import env_rule
from envlib.data.holdout import splitting
from envlib.env.runner import EnvRunner
from envlib.storage.changes import ALLOW_FLAG, Inputs
from envlib.storage.history import History, check_run, env_part, record_run
from envlib.storage.journal import saved_split
from envlib.storage.run_dir import STORE, list_checkpoints
from envlib.types.protocol import Status
from envlib.types.split_rule import RULE_VARIABLE, SplitRule

log = logging.getLogger("distaff")

ALLOW_CHANGES = {
    ALLOW_FLAG.removeprefix("--"): {
        "action": "store_true",
        "help": "Resume even if the data, the model or a setting has changed.",
    }
}
"""The option of a `Command` that resumes earlier work."""


class ServedRun:
    """The run of a rollout API, as an environment that is about to join it sees it."""

    def __init__(self, api: Service) -> None:
        self._api = api

    @cached_property
    def _status(self) -> Status:
        return Status.model_validate_json(self._api.call("/v1/status").content)

    @property
    def _run_dir(self) -> Path | None:
        run_dir = Path(self._status.run_dir)
        return run_dir if (run_dir / STORE).exists() else None

    def split(self) -> SplitRule | None:
        """Return the rule of the run's held-out split, if it has one yet. This waits for the API."""
        run_dir = self._run_dir
        return History.read(run_dir, any(self._status.counts.values())).split if run_dir else None

    def join(self, runner: EnvRunner, inputs: Inputs, allow_changes: bool) -> None:
        """Compare the environment's inputs with the run's history, and record them if they are accepted."""
        if (run_dir := self._run_dir) is None:
            advice = f". If the first release began the run, set {RULE_VARIABLE}=ranked" * bool(inputs.split)
            message = "%s is not on this machine, so a change of the data or the code cannot be noticed%s"
            log.warning(message, self._status.run_dir, advice)
            return
        parts = {env_part(runner.name): (inputs, env_rule(runner.env.config))}
        started = any(self._status.counts.values())
        runner.env.state_file = state_file = run_dir / f"{runner.name}.state"
        if started or list_checkpoints(run_dir):
            check_run(run_dir, parts, allow_changes, started)
        else:
            state_file.unlink(missing_ok=True)
        record_run(run_dir, parts, self._status.leased_step, started)


@contextmanager
def journal_split(runner: EnvRunner, path: Path | None, command: str, allow_changes: bool) -> Iterator[None]:
    """Inside the block, split tasks as the journal that the command is going to resume did."""

    def choose() -> SplitRule | None:
        return (
            saved_split(path, lambda: runner.settings(command, data=False), allow_changes) if path else None
        )

    with splitting(choose):
        yield
