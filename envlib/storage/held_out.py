"""The files in which a run keeps the episodes of its own evaluations: `held_out/step_N/ENV.jsonl`.

The first line of a file is its `Header`, and each further line is one episode. Only the viewer reads these
files. No evaluation resumes from one, so a step that is repeated is always sampled again.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from envlib.runtime.errors import DistaffError
from envlib.storage.files import atomic_write
from envlib.storage.run_dir import checkpoint_step

HELD_OUT = "held_out"
FORMAT = 1
MAX_EVALUATIONS = 32
"""The most files that are kept for one environment."""


class Header(BaseModel):
    """Describes one evaluation of one environment."""

    format: int = FORMAT
    env: str
    step: int
    """The step at which the evaluation began."""
    metrics: dict[str, float]
    """The evaluation's metrics. The file belongs to the run only while `metrics.jsonl` has these values."""
    task_digests: list[str]
    """The fingerprint of each task that is kept, by which it is found in an evaluation on other data."""
    episodes: int
    """The number of episodes that were sampled, of which the file may hold only a part."""


def save_evaluation(run_dir: Path, header: Header, episodes: Iterable[dict[str, Any]]) -> None:
    """Write an evaluation atomically, and delete the files that it outdates or that exceed the limit.

    A file of this or a later step comes from before a resume, and so from weights that the run has lost.
    """
    name = f"{header.env}.jsonl"
    saved = {checkpoint_step(path.parent): path for path in step_files(run_dir / HELD_OUT, name)}
    kept = _evenly_spaced([*sorted(step for step in saved if step < header.step), header.step])
    for step in saved.keys() - kept[:-1]:
        saved[step].unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the folder may hold the files of other environments
            saved[step].parent.rmdir()
    path = run_dir / HELD_OUT / f"step_{header.step:06d}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in [dict(header), *episodes])


def step_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match a pattern in the `step_N` folders of a folder."""
    return [path for path in folder.glob(f"step_*/{pattern}") if re.fullmatch(r"step_\d+", path.parent.name)]


def read_header(path: Path) -> Header:
    """Return the first line of a file. Raise a `DistaffError` if it is damaged or has a newer format."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.readline())
        if fields["format"] > FORMAT:
            raise DistaffError(f"{path} has format {fields['format']}, which is newer than this Distaff")
        return Header.model_validate(fields)
    except (ValueError, LookupError, TypeError):
        raise DistaffError(f"{path}, line 1 is damaged. Delete the file") from None


def _evenly_spaced(steps: list[int]) -> list[int]:
    """Drop the steps whose neighbours are closest together. The first and the last always stay."""
    while len(steps) > MAX_EVALUATIONS:
        del steps[min(range(1, len(steps) - 1), key=lambda index: steps[index + 1] - steps[index - 1])]
    return steps
