"""Checking that a trainer continues the same experiment, and recording what has changed."""

from pathlib import Path

from envlib.config import RunConfig
from envlib.config.resume import run_inputs, run_rule
from envlib.storage.history import RUN, History, check_run, record_run
from envlib.storage.run_dir import METRICS
from trainer.checkpoint.save_load import read_step
from trainer.model.lora import lora_settings


class Resumption:
    """Compares a trainer's model and settings with the run's history, and raises an error on a refusal.

    Nothing is written until `record`, so a trainer that fails to start leaves the history as it was.

    Attributes:
        step: The step of the checkpoint, or 0 without one.
        earlier_models: The other names that the run's model has had, such as its path before a move.
    """

    def __init__(
        self, config: RunConfig, run_dir: Path, checkpoint: Path | None, allow_changes: bool
    ) -> None:
        self._run_dir = run_dir
        self._parts = {RUN: (run_inputs(config), run_rule(config, trained=checkpoint is not None))}
        self.step = read_step(checkpoint, None, lora_settings(config.trainer)) if checkpoint else 0
        self.earlier_models: list[str] = []
        metrics = run_dir / METRICS
        if checkpoint or (metrics.exists() and metrics.stat().st_size):
            check_run(run_dir, self._parts, allow_changes)
            history = History.read(run_dir)
            history.add(self._parts, self.step)
            self.earlier_models = history.earlier_values("model")

    def record(self) -> None:
        """Add the changes to the run's history, and warn of those that matter."""
        record_run(self._run_dir, self._parts, self.step)
