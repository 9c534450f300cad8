"""The run directory, where the processes of a run meet: its files' names, and its locks."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from envlib.errors import DistaffError

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
STORE = "rollouts.db"
METRICS_FORMAT = 1


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:06d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """The finished checkpoints, oldest first."""
    found = [path for path in run_dir.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def read_metrics(run_dir: Path) -> list[dict[str, float]]:
    """One entry for each step. A last line that is still being written is left for the next reading."""
    path = run_dir / METRICS
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    entries = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            newer = entry["format"] > METRICS_FORMAT
        except (ValueError, KeyError, TypeError):
            raise DistaffError(f"{path}, line {number}: not a line of metrics. Mend or delete it") from None
        if newer:
            raise DistaffError(f"{path} has format {entry['format']}, which is newer than this Distaff")
        entries.append(entry)
    return entries


@contextmanager
def exclusive(run_dir: Path, role: str) -> Iterator[None]:
    """Create the run directory, and be its only process of this role. The lock dies with the process."""
    run_dir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run_dir / f".{role.lower().replace(' ', '-')}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise DistaffError(f"another {role} is using {run_dir}. Stop it, or give another --run-dir") from None
    try:
        yield
    finally:
        lock.release()
