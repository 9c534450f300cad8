"""A journal: a JSONL file that a command appends to, and resumes after an interruption."""

import fcntl
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from envlib.runtime.errors import DistaffError
from envlib.storage.changes import ALLOW_FLAG, Change, Inputs, compare
from envlib.storage.files import write_text
from envlib.types.split_rule import SplitRule

log = logging.getLogger("distaff")

FORMAT = 1
SPLIT_FORMAT = 2
"""The `.settings` file of results whose tasks the first release would split differently."""
FINGERPRINTS = "distaff_inputs"
"""The key of a journal's settings that may hold fingerprints, as a dumped `Inputs`."""
NEWEST_LINE_FORMAT = 5
"""The newest format that a single line may declare. `ScoredDataGroup.format` describes them."""


class Journal:
    """An open journal, as `open_journal` yields it."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield the entries in the file, and repair a torn last line. Read them all before calling `add`."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            try:
                entry = json.loads(line)
                newer = entry["format"] > NEWEST_LINE_FORMAT
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n"):
                    raise DistaffError(f"{self.path}, line {number} is damaged. Delete that line") from None
                log.warning("%s ended in an incomplete line, whose work will be done again", self.path)
                self._file.truncate(self._file.tell() - len(line))
                return
            if newer:
                raise DistaffError(f"{self.path} has format {entry['format']}, newer than this Distaff")
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
            yield entry

    def add(self, entry: dict[str, Any]) -> None:
        """Append an entry, and sync it to disk."""
        self._file.write(json.dumps({"format": FORMAT} | entry, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def open_journal(wanted: Path, settings: dict[str, Any], allow_changes: bool = False) -> Iterator[Journal]:
    """Open a JSONL file of results for appending, so that an interrupted command can resume.

    An existing file is resumed only if it was written with the same settings, data and model. Otherwise it is
    left as it is, and a numbered file beside it, such as `results_1.jsonl`, is used. An edit of the
    environment's code only causes a warning. The file is locked while it is open.

        with open_journal(Path("results.jsonl"), runner.settings("sweep")) as journal:
            done = {entry["id"] for entry in journal.entries()}
            if 7 not in done:
                journal.add({"id": 7, "reward": 1.0})

    Args:
        wanted: The preferred path. `journal.path` is the path that is actually used.
        settings: The JSON values that the results depend on. They are saved in a `.settings` file, along with
            each change of them.
        allow_changes: Whether to resume the file even though the settings have changed.
    """
    wanted = wanted.expanduser()
    if wanted.is_dir():
        raise DistaffError(f"{wanted} is a folder. Name a .jsonl file to write")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    inputs = _as_inputs(settings)
    path, saved = _choose(wanted, inputs, allow_changes)
    if path != wanted:
        reason = _read_saved(wanted, inputs).conflict(allow_changes)
        log.warning("%s is kept as it is, since %s. Writing to %s", wanted, reason, path)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DistaffError(f"another command is writing {path}. Stop it, or name another file") from None
        _save_settings(path, saved, inputs)
        yield Journal(path, file)


def saved_split(
    wanted: Path, settings: Callable[[], dict[str, Any]], allow_changes: bool
) -> SplitRule | None:
    """Return the rule of the held-out split of the file that `open_journal` would resume, if there is one.

    This is asked before the data has been loaded, so a setting that names other files is not held against
    a file that knows their fingerprint.
    """
    if not (wanted := wanted.expanduser()).is_file():
        return None
    inputs = _as_inputs(settings())
    for path in itertools.takewhile(Path.exists, _candidates(wanted)):
        saved = _read_saved(path, inputs)
        undecided = saved.inputs.contents.keys() - inputs.contents.keys()
        saved.changes = [change for change in saved.changes if change.what not in undecided]
        if not saved.conflict(allow_changes):
            return saved.inputs.split
    return None


def settings_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.settings")


@dataclass
class _Saved:
    """What a journal's `.settings` file says, and how the current inputs differ from that."""

    inputs: Inputs = field(default_factory=Inputs)
    history: list[dict[str, Any]] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    problem: str | None = None

    def conflict(self, allow_changes: bool) -> str | None:
        """Return the reason why the file cannot be resumed, or `None` if it can."""
        spoiling = [change for change in self.changes if change.spoils]
        possible = all(change.severity != "impossible" for change in spoiling)
        if not spoiling or (allow_changes and possible):
            return self.problem
        keys = [change.what for change in spoiling if change.what in self.inputs.settings]
        reasons = [f"it was made with another {', '.join(keys)}"] if keys else []
        reasons += [change.text for change in spoiling if change.what not in keys]
        return "; ".join(reasons[:10]) + f" ({ALLOW_FLAG} would resume it)" * possible


def _as_inputs(settings: dict[str, Any]) -> Inputs:
    plain = {key: value for key, value in settings.items() if key != FINGERPRINTS}
    return Inputs.model_validate(settings.get(FINGERPRINTS, {}) | {"settings": plain})


def _candidates(wanted: Path) -> Iterator[Path]:
    yield wanted
    yield from (wanted.with_stem(f"{wanted.stem}_{number}") for number in itertools.count(1))


def _choose(wanted: Path, inputs: Inputs, allow_changes: bool) -> tuple[Path, _Saved]:
    files = ((path, _read_saved(path, inputs)) for path in _candidates(wanted))
    return next((path, saved) for path, saved in files if not saved.conflict(allow_changes))


def _read_saved(path: Path, inputs: Inputs) -> _Saved:
    if not path.exists() or not path.stat().st_size:
        return _Saved()
    try:
        values = json.loads(settings_path(path).read_bytes())
        if values["format"] > SPLIT_FORMAT:
            return _Saved(problem="a newer Distaff wrote it")
        fingerprints = values.get("inputs", {"split": "ranked"})  # the first release saved none
        saved = Inputs.model_validate(fingerprints | {"settings": values["settings"]})
        history = [change for change in values.get("changes", []) if change["text"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return _Saved(problem=f"no {settings_path(path).name} says how it was made")
    changes = compare(saved, inputs, lambda key, *_: "impossible" if key == "command" else "refused")
    return _Saved(saved, history, changes)


def _save_settings(path: Path, saved: _Saved, inputs: Inputs) -> None:
    """Write the `.settings` file, and warn of each change that some of the saved results predate."""
    history = list(saved.history)
    if saved.changes:
        with path.open("rb") as file:
            lines = sum(1 for _ in file)
        history += [{"after_line": lines, "text": change.text} | change.entry() for change in saved.changes]
    for change in history:
        if change.get("severity") != "free":
            log.warning(
                "%s is resumed, although after its line %s %s", path, change.get("after_line"), change["text"]
            )
    inputs = saved.inputs.updated(inputs)
    values = {
        "format": SPLIT_FORMAT if inputs.split == "threshold" else FORMAT,
        "settings": inputs.settings,
        "inputs": inputs.model_dump(exclude={"settings"}, exclude_defaults=True),
        "changes": history,
    }
    write_text(settings_path(path), json.dumps(values, indent=1))
