"""Choosing one of a run's checkpoints: by its step, as the latest, or as the best by a held-out metric."""

import re
from pathlib import Path
from statistics import fmean
from typing import Literal

from envlib.runtime.errors import DistaffError
from envlib.storage.changes import Inputs
from envlib.storage.history import RUN, History
from envlib.storage.run_dir import checkpoint_path, checkpoint_step, list_checkpoints, read_metrics
from trainer.checkpoint.integrity import find_damage

StepChoice = int | Literal["best"] | None
"""A step, the best checkpoint, or with `None` the latest one."""


def held_out_value(line: dict[str, float], metric: str) -> float | None:
    """Return a held-out metric from a line of `metrics.jsonl`, or `None` if the line lacks it.

    A name without its environment, such as `reward`, is the mean over the environments that log it.
    """
    if (name := f"eval/{metric.removeprefix('eval/')}") in line:
        return line[name]
    values = [value for key, value in line.items() if re.fullmatch(rf"eval/[^/]+/{re.escape(metric)}", key)]
    return fmean(values) if values else None


def best_step(run_dir: Path, metric: str, mode: str, unsaved: int | None = None) -> int | None:
    """Return the earliest step with the best value, among those with a checkpoint and the step `unsaved`."""
    steps = {*map(checkpoint_step, list_checkpoints(run_dir)), unsaved}
    lines = (line for line in read_metrics(run_dir) if line["step"] in steps)
    values = {int(line["step"]): v for line in lines if (v := held_out_value(line, metric)) is not None}
    return (max if mode == "max" else min)(values, key=values.__getitem__, default=None)


def select_checkpoint(run_dir: Path, step: StepChoice) -> Path:
    """Return an intact checkpoint of a run, or raise an error that lists the steps to choose from."""
    if not (checkpoints := list_checkpoints(run_dir)):
        raise DistaffError(f"{run_dir} has no checkpoint. Name the directory of a run that has saved one")
    steps = ", ".join(str(checkpoint_step(path)) for path in checkpoints)
    if step == "best":
        settings = History.read(run_dir).parts.get(RUN, Inputs()).settings
        metric = settings.get("trainer.best_metric")
        if not metric or (step := best_step(run_dir, metric, settings["trainer.best_mode"])) is None:
            reason = f"none has been evaluated on '{metric}'" if metric else "it has no trainer.best_metric"
            raise DistaffError(f"{run_dir} has no best checkpoint, as {reason}. Name a step: {steps}")
    checkpoint = checkpoints[-1] if step is None else checkpoint_path(run_dir, step)
    if checkpoint not in checkpoints:
        raise DistaffError(f"{run_dir} has no checkpoint of step {step}. It has: {steps}")
    if problem := find_damage(checkpoint):
        raise DistaffError(f"{checkpoint} is damaged ({problem}). Pick another with --step: {steps}")
    return checkpoint
