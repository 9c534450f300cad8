"""The run directory that the processes of a run share: its file names, its metrics and its locks."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

import filelock

from envlib.runtime.errors import DistaffError

CONFIG = "config.yaml"
EVALUATIONS = "evaluations"
HISTORY = "history.json"
METRICS = "metrics.jsonl"
STORE = "rollouts.db"
METRICS_FORMAT = 1
SFT_SAMPLES, SFT_HELD_OUT = "sft.jsonl", "sft_held_out.jsonl"
"""The tokenized rows of a supervised run, as dumps."""


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:06d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first."""
    paths = [path for path in run_dir.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(paths, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def read_metrics(run_dir: Path) -> list[dict[str, float]]:
    """Return one entry for each step. A last line that is still being written is left out."""
    with closing(MetricsFollower(run_dir)) as follower:
        return follower.read_new()[1]


class MetricsFollower:
    """Reads `metrics.jsonl` as it grows, at a cost that does not depend on how long it already is."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / METRICS
        self._file: IO[bytes] | None = None  # kept open, so that no other file can reuse its inode
        self._offset, self._line_number, self._last_line = 0, 1, b""

    def read_new(self) -> tuple[bool, list[dict[str, float]]]:
        """Return whether the file was replaced since the last call, and the entries not yet returned.

        A trainer replaces the file when it restarts. The last entry is returned again if evaluation results
        have been added to it.
        """
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return False, []
        replaced = self._file is None or not os.path.samestat(status, os.fstat(self._file.fileno()))
        if self._file is None or replaced:
            self.close()
            self._file = self._path.open("rb", 0)
            self._offset, self._line_number, self._last_line = 0, 1, b""
        self._file.seek(self._offset)
        *lines, _ = self._file.read().split(b"\n")
        seen = self._line_number, self._last_line
        unseen = [pair for pair in enumerate(lines, self._line_number) if pair != seen]
        entries = [self._parse(number, line) for number, line in unseen if line.strip()]
        if lines:
            self._offset += sum(len(line) + 1 for line in lines[:-1])
            self._line_number, self._last_line = self._line_number + len(lines) - 1, lines[-1]
        return replaced, entries

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _parse(self, number: int, line: bytes) -> dict[str, float]:
        try:
            entry = json.loads(line)
            newer = entry["format"] > METRICS_FORMAT
        except (ValueError, KeyError, TypeError):
            raise DistaffError(f"{self._path}, line {number}: not valid metrics. Fix or delete it") from None
        if newer:
            raise DistaffError(f"{self._path} has format {entry['format']}, which is newer than this Distaff")
        return entry


@contextmanager
def lock_run_dir(run_dir: Path, role: str) -> Iterator[None]:
    """Create the run directory, and lock it against other processes of the same role.

    The operating system releases the lock if the process dies.
    """
    run_dir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run_dir / f".{role.lower().replace(' ', '-')}.lock")
    try:
        acquired = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise DistaffError(f"another {role} is using {run_dir}. Stop it, or give another --run-dir") from None
    with acquired:
        yield
