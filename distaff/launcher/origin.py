"""`--from RUN[:STEP]`: starting a run from another run's checkpoint.

The weights are copied into the new run as a full model, since it needs them whenever it resumes, and the
other run may delete its checkpoint. They are the new run's `model`, and so its KL reference and LoRA base.
With `trainer.load_in_4bit`, an adapter is copied unmerged, and still needs its base.
"""

import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import BaseModel

from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.imports import heavy_imports
from envlib.runtime.model_fingerprints import json_digest
from envlib.storage.files import existing_path, write_text
from envlib.storage.run_dir import CONFIG, checkpoint_step, list_checkpoints
from trainer.checkpoint.integrity import STATE, read_state
from trainer.checkpoint.selection import StepChoice, select_checkpoint

FORMAT = 1
ORIGIN, START = "origin.json", "start"


class Origin(BaseModel):
    """The contents of `origin.json`: the checkpoint that a run began with."""

    format: int = FORMAT
    run: str
    step: int
    model: str
    """The model that the first run of the chain began with."""
    digest: str
    """A fingerprint of the checkpoint, by which it is recognized after a move."""


class Start:
    """Where a run's weights come from. If that is another run, building this sets `config.model`.

    Args:
        run_dir: The new run's directory. If it already has an origin, `spec` may be left out.
        spec: `RUN`, `RUN:STEP`, `RUN:best`, or the folder of a checkpoint.
        config: The new run's config.
        source: The file that the config was read from, if any.
    """

    def __init__(self, run_dir: Path, spec: str | None, config: RunConfig, source: Path | None) -> None:
        if source and source.resolve() == (run_dir / CONFIG).resolve() and not (run_dir / "logs").exists():
            raise DistaffError(
                f"the run would overwrite {source} with its own {CONFIG}. Give another --run-dir"
            )
        self._run_dir, self._saved, self._named_model = run_dir, read_origin(run_dir), config.model
        self.origin = self._resolve(*_parse(spec)) if spec else self._saved
        self._folder = (run_dir / START).resolve()
        self._merge = not config.trainer.load_in_4bit  # rounding a merged model would erase the adapter
        if self.origin:
            config.model = str(self._folder)

    @property
    def comment(self) -> str:
        """A line for the top of the run's saved config."""
        origin = self.origin
        return f"# This run began at step {origin.step} of {origin.run!r}.\n" if origin else ""

    def create(self) -> list[str]:
        """Copy the weights into the run directory, unless they are there. Return messages for the user."""
        if (origin := self.origin) is None:
            return []
        if origin != self._saved or not self._folder.exists():
            with heavy_imports():
                from distaff.export import export

            (self._run_dir / ORIGIN).unlink(missing_ok=True)
            shutil.rmtree(self._folder, ignore_errors=True)
            with redirect_stdout(None):
                export(Path(origin.run), self._folder, origin.step, self._merge, "float32", stack=True)
            write_text(self._run_dir / ORIGIN, origin.model_dump_json(indent=1) + "\n")
        messages = [f"This run began at step {origin.step} of {origin.run}"]
        expected = {origin.model, existing_path(origin.model), self._folder} - {None}
        if (name := self._named_model) and expected.isdisjoint([name, existing_path(name)]):
            messages.append(
                f"warning: model is '{name}', but that checkpoint was trained from '{origin.model}'"
            )
        return messages

    def _resolve(self, run: Path, step: StepChoice) -> Origin:
        saved = self._saved
        if run.resolve() == self._run_dir.resolve():
            raise DistaffError(f"--from starts a new run, so it needs another --run-dir than {run}")
        if not list_checkpoints(self._run_dir):
            if not saved and (self._run_dir / START).exists() and not (self._run_dir / ".run.lock").exists():
                raise DistaffError(f"{self._run_dir / START} already exists. Give another --run-dir")
            if not (saved and saved.run == str(run.resolve()) and not list_checkpoints(run)):
                return _origin(run, step)
        # The same command resumes, although the other run may since have gone on, moved or been deleted.
        if saved and step in (None, "best", saved.step):
            if saved.run == str(run.resolve()):
                return saved
            if (
                saved.step in map(checkpoint_step, list_checkpoints(run))
                and _origin(run, saved.step).digest == saved.digest
            ):
                return saved
        began = f"began at step {saved.step} of {saved.run}" if saved else "began without --from"
        raise DistaffError(f"{self._run_dir} holds a run that {began}. Give another --run-dir")


def read_origin(run_dir: Path) -> Origin | None:
    """Return where a run began, or `None` if it began with a model of its own."""
    if not (path := run_dir / ORIGIN).exists():
        return None
    try:
        origin = Origin.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise DistaffError(f"{path} is damaged ({first_line(error)}). Restore it from a copy") from None
    if origin.format > FORMAT:
        raise DistaffError(f"{path} has format {origin.format}, which is newer than this Distaff")
    return origin


def _parse(spec: str) -> tuple[Path, StepChoice]:
    path = Path(spec).expanduser()
    if (path / STATE).is_file() and re.fullmatch(r"step_\d+", (path := path.resolve()).name):
        return path.parent.parent, checkpoint_step(path)
    if path.is_dir() or not (match := re.fullmatch(r"(?is)(.+):([0-9]{1,9}|best)", spec)):
        return path, None
    return Path(match[1]).expanduser(), int(match[2]) if match[2].isdecimal() else "best"


def _origin(run: Path, step: StepChoice) -> Origin:
    state, earlier = read_state(select_checkpoint(run, step)), read_origin(run)
    model, digest = earlier.model if earlier else state["model"], json_digest(state)
    return Origin(run=str(run.resolve()), step=state["step"], model=model, digest=digest)
