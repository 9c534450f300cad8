"""Decides whether `distaff run` may resume a run, and saves its `config.yaml` and its history.

Only an environment's own process can fingerprint its data. So on a resume, each environment loads its tasks
and reports to the launcher, while the rollout API and the trainer wait. A refusal then changes nothing.
"""

import itertools
from pathlib import Path
from typing import Any

import yaml

from distaff.environments import Environment
from distaff.launcher.approval import Approval
from envlib.config import CONFIG_FORMAT, RunConfig, public_settings
from envlib.config.loading import load_config
from envlib.config.resume import env_rule, run_inputs, run_rule
from envlib.data.fingerprints.digests import file_digest
from envlib.data.holdout import current_rule, splitting
from envlib.storage.changes import Change, Inputs
from envlib.storage.files import existing_path, write_text
from envlib.storage.history import (
    RUN,
    History,
    env_list_settings,
    env_part,
    env_settings,
    history_lock,
    refuse_changes,
    warnings_of,
)
from envlib.storage.run_dir import CONFIG, HISTORY, METRICS, STORE, checkpoint_step, list_checkpoints
from envlib.types.split_rule import SplitRule


class Resume:
    """The launcher's check of a run directory. Building it refuses whatever can be seen without the data.

    A changed run is refused if it has a checkpoint. Otherwise it is archived, and the run starts afresh.

    Attributes:
        split: The rule by which the run's environments split their tasks.
        approved: Whether the run may begin. Until then, only its logs are written to.
        moved_to: The folder of the archived attempt, if there is one.
    """

    def __init__(
        self,
        run_dir: Path,
        config: RunConfig,
        envs: dict[str, Environment],
        allow_changes: bool = False,
        comment: str = "",
    ) -> None:
        self._comment = comment
        self._run_dir, self._config, self._envs, self._allow = run_dir, config, envs, allow_changes
        self._checkpoints = list_checkpoints(run_dir)
        self._messages: list[str] = []
        self.approved = False
        self.moved_to: Path | None = None
        if (run_dir / CONFIG).exists():
            load_config(str(run_dir / CONFIG))  # refuses a newer format
        self._entries = [
            {"type": env.spec, **public_settings(env.config), "name": name} for name, env in envs.items()
        ]
        self._parts = {RUN: (self._run_inputs(), run_rule(config, trained=bool(self._checkpoints)))}
        for entry, (name, env) in zip(self._entries, envs.items(), strict=True):
            self._parts[env_part(name)] = Inputs(settings=env_settings(entry)), env_rule(env.config)
        differences = History.read(run_dir).differences(self._parts)
        self._settle([change for part, change in differences if part == RUN or not _names_files(change)])
        with splitting(lambda: config.split_rule):
            self.split = History.read(run_dir).split or current_rule()
        if not self._checkpoints and not (run_dir / STORE).exists():
            self.approve({})

    def poll(self, approval: Approval) -> list[str]:
        """Let the run begin once every environment is accepted. Return new messages for the user."""
        if not self.approved and (reports := approval.reports(list(self._envs))) is not None:
            self.approve(reports)
        if self.approved and not approval.granted:
            approval.grant()
        messages, self._messages = self._messages, []
        return messages

    def approve(self, reports: dict[str, Inputs]) -> None:
        """Check the inputs that the environments reported, and write the config and the history."""
        run_dir = self._run_dir
        for name, inputs in reports.items():
            self._parts[env_part(name)] = inputs, env_rule(self._envs[name].config)
        self._settle([change for _, change in History.read(run_dir).differences(self._parts)])
        with history_lock(run_dir):
            history = History.read(run_dir)
            changes = history.add(self._parts, max(map(checkpoint_step, self._checkpoints), default=0))
            history.run_dir, history.split = str(run_dir.resolve()), self.split
            history.write(run_dir)
        write_config(run_dir, self._config, self._entries, self.split, self._comment)
        self._messages += [f"warning: {text}" for text in warnings_of(changes, run_dir)]
        self.approved = True

    def _run_inputs(self) -> Inputs:
        inputs = run_inputs(self._config)
        inputs.settings |= env_list_settings(self._entries)
        for name, env in self._envs.items():
            if (source := Path(env.spec.partition(":")[0])).is_file() and source.suffix == ".py":
                inputs.contents[f"env.{name}.type"] = f"{file_digest(source)}:{env.cls.__name__}"
        return inputs

    def _settle(self, changes: list[Change]) -> None:
        if self._checkpoints:
            refuse_changes(self._run_dir, changes, self._allow)
        elif spoiling := [change.text for change in changes if change.spoils]:
            self.moved_to = _archive_attempt(self._run_dir)
            if self.moved_to:
                moved = (
                    f"Moved an earlier attempt with different settings and no checkpoint to {self.moved_to}"
                )
                self._messages.append(f"{moved}: {spoiling[0]}")


def write_config(
    run_dir: Path, config: RunConfig, envs: list[dict[str, Any]], split: SplitRule | None, comment: str
) -> None:
    """Write a run's `config.yaml`. `envs` are the entries of its `env` section, without their secrets."""
    values = config.public_values() | {"format": 1 if split == "ranked" else CONFIG_FORMAT, "env": envs}
    write_text(run_dir / CONFIG, comment + yaml.safe_dump(values, sort_keys=False))


def save_config(run_dir: Path, config: RunConfig, envs: dict[str, Environment]) -> Path | None:
    """Write the resolved config into the run directory, without checking the environments' data.

    If the directory holds a run with incompatible settings, raise an error if that run has a checkpoint.
    Otherwise archive that attempt and return the folder that it was moved to.
    """
    resume = Resume(run_dir, config, envs)
    resume.approve({})
    return resume.moved_to


def _names_files(change: Change) -> bool:
    """Whether a setting may name files that have only moved, which the environment's report will show."""
    values = change.now if isinstance(change.now, list) else [change.now]
    return any(map(existing_path, values)) or change.what == "env.tokenizer_name"


def _archive_attempt(run_dir: Path) -> Path | None:
    """Move the rollouts and metrics of an attempt that cannot be resumed into `attempts/N`."""
    if not (run_dir / STORE).exists():
        (run_dir / HISTORY).unlink(missing_ok=True)
        (run_dir / CONFIG).unlink(missing_ok=True)
        return None
    folders = (run_dir / "attempts" / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    for path in [*run_dir.glob(f"{STORE}*"), *(run_dir / n for n in (METRICS, "wandb_id", CONFIG, HISTORY))]:
        if path.exists():
            path.rename(folder / path.name)
    return folder
