"""A run's `history.json`: what the run depends on, and each change of that with its step."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import filelock
import yaml
from pydantic import BaseModel

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.redaction import without_secrets
from envlib.storage.changes import ALLOW_FLAG, Change, Inputs, SettingRule, compare
from envlib.storage.files import write_text
from envlib.storage.run_dir import CONFIG, HISTORY, METRICS, list_checkpoints
from envlib.types.split_rule import SplitRule

log = logging.getLogger("distaff")

FORMAT = 1
RUN = "run"
"""The part of the history that holds the model and the settings outside `env`."""
# `distaff run` picks new ports at each start, and a URL may hold a password.
_ADDRESSES = {
    "api.port",
    "api.url",
    "inference.port",
    "inference.urls",
    "openai.base_url",
    "teacher.base_url",
}

Parts = Mapping[str, tuple[Inputs, SettingRule]]
"""By the name of each part of a run, its current inputs and the rule for its settings."""


def env_part(name: str) -> str:
    """Return the name of an environment's part of the history."""
    return f"environment {name}"


def run_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings outside `env` of a dumped config by their dotted keys, without secrets."""
    settings: dict[str, Any] = {}
    for key, value in without_secrets(config).items():
        if isinstance(value, dict):
            settings |= {f"{key}.{name}": item for name, item in value.items()}
        elif key not in ("env", "format"):
            settings[key] = value
    return {key: value for key, value in settings.items() if key not in _ADDRESSES}


def env_settings(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of one dumped `env` entry by their dotted keys."""
    return {f"env.{key}": value for key, value in entry.items() if key not in ("type", "name")}


def env_list_settings(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return which environments a saved config has, as settings."""
    types = {f"env.{entry.get('name')}.type": entry.get("type") for entry in entries}
    return {"env": sorted(str(entry.get("name")) for entry in entries)} | types


class DumpPosition(BaseModel):
    """How many groups of its dump a replay had read at some step, and their fingerprint."""

    groups: int
    digest: str


class History(BaseModel):
    """The contents of `history.json`."""

    format: int = FORMAT
    run_dir: str | None = None
    """Where the run was when its `config.yaml` was written, so that the paths in it can follow a move."""
    split: SplitRule | None = None
    changes: list[dict[str, Any]] = []
    """Each change applies to the steps after its `after_step`."""
    parts: dict[str, Inputs] = {}
    dump: dict[int, DumpPosition] = {}
    """For a replay, the position in the dump at each checkpoint."""

    @classmethod
    def read(cls, run_dir: Path, started: bool = False) -> Self:
        """Read a run's history, or reconstruct what can be known of a run that has none.

        `started` says that the run has sampled something, which its files may not show.
        """
        path = run_dir / HISTORY
        if not path.exists():
            history = cls._reconstruct(run_dir, started)
            if not path.exists():  # or another process began the run meanwhile, and its files misled us
                return history
        try:
            values = json.loads(path.read_bytes())
            if values["format"] > FORMAT:
                raise DistaffError(f"{path} has format {values['format']}, which is newer than this Distaff")
            return cls.model_validate(values)
        except (ValueError, KeyError, TypeError) as error:
            raise DistaffError(f"{path} is damaged ({first_line(error)}). Restore it from a copy") from None

    @classmethod
    def _reconstruct(cls, run_dir: Path, started: bool) -> Self:
        checkpoints, history = list_checkpoints(run_dir), cls()
        if started or checkpoints or (run_dir / METRICS).exists():
            history.split = "ranked"
        for checkpoint in checkpoints:
            with suppress(OSError, ValueError, KeyError, TypeError):  # the trainer reports a damaged one
                state = json.loads((checkpoint / "trainer_state.json").read_bytes())
                trainer = state.get("schedule", {}) | (state.get("lora") or {"lora_rank": 0})
                settings = run_settings({"model": state["model"], "trainer": trainer})
                history.parts[RUN] = Inputs(settings=settings)
        # A file that `distaff run` did not write lacks some of these keys, and says nothing about the run.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
            saved = yaml.safe_load((run_dir / CONFIG).read_bytes())
            envs = {env_part(entry["name"]): Inputs(settings=env_settings(entry)) for entry in saved["env"]}
            history.split = "ranked" if saved["format"] == 1 else "threshold"
            history.parts = {RUN: Inputs(settings=run_settings(saved) | env_list_settings(saved["env"]))}
            history.parts |= envs
        return history

    def differences(self, parts: Parts) -> list[tuple[str, Change]]:
        """Return each change, with the name of its part."""
        return [
            (part, change)
            for part, (inputs, rule) in parts.items()
            for change in compare(self._saved(part), inputs, rule)
        ]

    def add(self, parts: Parts, step: int) -> list[Change]:
        """Take `parts` as the run's inputs after `step`, and return the changes."""
        differences = self.differences(parts)
        self.changes += [{"after_step": step, "part": part} | change.entry() for part, change in differences]
        for part, (inputs, _) in parts.items():
            self.parts[part] = self._saved(part).updated(inputs).model_copy(update={"split": None})
            self.split = inputs.split or self.split
        return [change for _, change in differences]

    def earlier_values(self, what: str, step: int = 0) -> list[Any]:
        """Return the values of a setting or fingerprint of `RUN` that were replaced after `step` or later."""
        changes = (change for change in self.changes if (change["part"], change["what"]) == (RUN, what))
        return [change["was"] for change in changes if change["after_step"] >= step]

    def write(self, run_dir: Path) -> None:
        """Write the file. Read and write it under `history_lock`, since several processes update it."""
        values = {"format": FORMAT} | self.model_dump(exclude_defaults=True)
        write_text(run_dir / HISTORY, json.dumps(values, indent=1) + "\n")

    def _saved(self, part: str) -> Inputs:
        return self.parts.get(part, Inputs()).model_copy(update={"split": self.split})


def history_lock(run_dir: Path) -> filelock.BaseFileLock:
    """Return the lock that guards an update of a run's history."""
    return filelock.FileLock(run_dir / ".history.lock")


def refuse_changes(run_dir: Path, changes: Iterable[Change], allow: bool) -> None:
    """Raise an error that names the changes with which the run may not go on, if there are any."""
    spoiling = [change for change in changes if change.spoils]
    impossible = [change for change in spoiling if change.severity == "impossible"]
    if refused := impossible or ([] if allow else spoiling):
        texts = list(dict.fromkeys(change.text for change in refused))
        more = f"; and {len(texts) - 10} more" if len(texts) > 10 else ""
        go_on = "" if impossible else f", or pass {ALLOW_FLAG} to go on all the same"
        raise DistaffError(
            f"the run in {run_dir} cannot resume: {'; '.join(texts[:10])}{more}. "
            f"Change that back, or give another --run-dir for a new run{go_on}"
        )


def check_run(run_dir: Path, parts: Parts, allow: bool, started: bool = False) -> None:
    """Call `refuse_changes` with the differences between `parts` and the run's history. Write nothing."""
    differences = History.read(run_dir, started).differences(parts)
    refuse_changes(run_dir, (change for _, change in differences), allow)


def record_run(run_dir: Path, parts: Parts, step: int, started: bool = False) -> History:
    """Add `parts` to the run's history, and log the changes."""
    with history_lock(run_dir):
        history = History.read(run_dir, started)
        changes = history.add(parts, step)
        history.write(run_dir)
    for text in warnings_of(changes, run_dir):
        log.warning("%s", text)
    return history


def warnings_of(changes: Iterable[Change], run_dir: Path) -> list[str]:
    """Return a warning for each change that the user should know of."""
    texts = dict.fromkeys(change.text for change in changes if change.severity != "free")
    return [f"{text}. The run goes on, and {run_dir / HISTORY} records the change" for text in texts]
