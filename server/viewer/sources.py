"""Where the viewer reads groups and metrics: a run directory or a dump. Neither is ever written to."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from envlib.runtime.errors import DistaffError
from envlib.storage.dumps import dump_model, read_dump
from envlib.storage.run_dir import METRICS, SFT_SAMPLES, STORE, MetricsFollower, read_metrics
from envlib.types.group import ScoredDataGroup
from envlib.types.protocol import Outcome
from envlib.types.serialization import SerializedGroup, read_metadata
from server.rollouts.ledger_reader import LedgerReader
from server.rollouts.store import open_read_only


@dataclass(frozen=True)
class Entry:
    """A new group, or a change to the step or state of a known one."""

    id: int
    step: int | None
    state: str
    """The task's state, or the reason if the task was dropped."""
    metadata: ScoredDataGroup | None
    """The group, perhaps without its per-token fields. `None` if only the step or state has changed."""


class RunSource:
    """Follows a run's store and metrics, while the run may still be writing them."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._unsettled: dict[int, tuple[int | None, str]] = {}
        """The step and state of each task that has been seen and may still change."""
        self._last_id, self._metrics = 0, MetricsFollower(run_dir)
        self._connect().close()

    def updates(self) -> Iterator[Entry]:
        """Yield the tasks that have finished sampling, or changed state, since the last call."""
        with closing(self._connect()) as ledger:
            for task in ledger.tasks_from(min(self._unsettled, default=self._last_id + 1)):
                task_id, now = task["id"], (task["step"], task["reason"] or task["state"])
                is_new = task_id > self._last_id
                before = (None, "sampling") if is_new else self._unsettled.pop(task_id, None)
                self._last_id = max(self._last_id, task_id)
                if before and (task["step"] is None or task["state"] == "leased"):
                    self._unsettled[task_id] = now
                if before and now != before:
                    yield Entry(task_id, *now, _metadata(ledger, task) if before[1] == "sampling" else None)

    def group(self, number: int) -> ScoredDataGroup | None:
        with closing(self._connect()) as ledger:
            body = ledger.group_body(number)
        return None if body is None else SerializedGroup.read(body).group()

    def model(self) -> str | None:
        with closing(self._connect()) as ledger:
            return ledger.trainer.model if ledger.has_trainer else None

    def metrics(self) -> list[dict[str, float]]:
        return read_metrics(self._run_dir)

    def new_metrics(self) -> tuple[bool, list[dict[str, float]]]:
        """Return whether the metrics file was replaced, and its lines since the last call."""
        return self._metrics.read_new()

    def sampling(self) -> int:
        """Count the tasks that are being sampled."""
        return sum(state == "sampling" for _, state in list(self._unsettled.values()))

    def _connect(self) -> LedgerReader:
        if not (path := self._run_dir / STORE).is_file():
            raise DistaffError(f"{self._run_dir} has no {STORE}. Name a run directory, or a `process` dump")
        return LedgerReader(open_read_only(path))


def _metadata(ledger: LedgerReader, task: sqlite3.Row) -> ScoredDataGroup:
    if (body := ledger.group_body(task["id"])) is not None:
        return read_metadata(body)
    outcome = Outcome.model_validate_json(task["outcome"])  # the group was invalid, or has been pruned
    return ScoredDataGroup(env=task["env"], key=task["key"], scores=outcome.rewards, errors=outcome.errors)


class DumpSource:
    """Follows a `process` dump, which may still be growing. A group's id is its line number."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._line = path, 0, 0
        self._line_offsets: dict[int, int] = {}
        next(read_dump(path, growing=True), None)  # raises at once if the file is not a dump

    def updates(self) -> Iterator[Entry]:
        for line, end, group in read_dump(self._path, self._offset, self._line, growing=True):
            self._line_offsets[line], self._offset, self._line = self._offset, end, line
            yield Entry(line, None, "saved" if group.has_signal() else "no_signal", group)

    def group(self, number: int) -> ScoredDataGroup | None:
        offset = self._line_offsets.get(number)
        return None if offset is None else next(read_dump(self._path, offset))[2]

    def model(self) -> str | None:
        return dump_model(self._path)

    def metrics(self) -> list[dict[str, float]]:
        return []

    def new_metrics(self) -> tuple[bool, list[dict[str, float]]]:
        return False, []

    def sampling(self) -> int:
        return 0


class OfflineRunSource(DumpSource):
    """Follows a run that samples nothing: its metrics, and the rows of `distaff sft` if it has any."""

    def __init__(self, run_dir: Path) -> None:
        self._metrics, self._has_rows = MetricsFollower(run_dir), (run_dir / SFT_SAMPLES).exists()
        self._path, self._offset, self._line, self._line_offsets = run_dir / SFT_SAMPLES, 0, 0, {}

    def updates(self) -> Iterator[Entry]:
        return (replace(entry, state="saved") for entry in (super().updates() if self._has_rows else []))

    def metrics(self) -> list[dict[str, float]]:
        return read_metrics(self._path.parent)

    def new_metrics(self) -> tuple[bool, list[dict[str, float]]]:
        return self._metrics.read_new()


Source = RunSource | DumpSource


def open_source(path: Path) -> Source:
    """Return the source for a dump or for any kind of run."""
    if not path.is_dir():
        return DumpSource(path)
    offline = not (path / STORE).exists() and any((path / name).exists() for name in (SFT_SAMPLES, METRICS))
    return OfflineRunSource(path) if offline else RunSource(path)
