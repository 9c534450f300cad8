"""Supervised fine-tuning on the samples that `distaff sft` has saved in the run directory."""

import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from envlib.config import RunConfig
from envlib.storage.dumps import read_dump
from envlib.storage.run_dir import SFT_HELD_OUT, SFT_SAMPLES, lock_run_dir
from envlib.types.batch_stream import SerializedBatch
from envlib.types.episode import NO_LOSS
from envlib.types.protocol import DataCursor
from envlib.types.serialization import SerializedGroup
from envlib.types.ticket import task_index
from trainer.algorithms.registry import check_user_functions
from trainer.distributed.rank_info import RankInfo
from trainer.distributed.world import World
from trainer.loop import TrainingLoop
from trainer.signals import waiting
from trainer.workers import leading_rank

log = logging.getLogger("distaff")

CURSOR = "sft"
"""The name of the checkpoint's data cursor, whose `next_ticket` counts the rows that have been trained on."""
HELD_OUT_BATCH = 256
_RL_METRICS = ("train/clip_fraction", "train/fresh_tokens")


def train_supervised(config: RunConfig, run_dir: Path, rank_info: RankInfo | None) -> None:
    """Run one trainer process of `distaff sft`. The same call resumes the run."""
    check_user_functions(supervised(config))
    with leading_rank(supervised(config), rank_info) as world:
        if world is None:
            return
        with lock_run_dir(run_dir, "trainer"):
            loop = _SupervisedLoop(config, run_dir, world)
            with loop.saving_on_stop():
                loop.run()


def supervised(config: RunConfig) -> RunConfig:
    """Return the config with the objective of supervised fine-tuning, unless it has a loss of its own."""
    objective = {
        "loss": config.trainer.loss or "trainer.algorithms.losses:sft",
        "advantage": "trainer.algorithms.advantages:unit_advantage",
        "importance_sampling": "none",
    }
    return config.model_copy(update={"trainer": config.trainer.model_copy(update=objective)})


class _SupervisedLoop(TrainingLoop):
    """Trains on `trainer.groups_per_step` rows in each step. Each epoch is a new seeded permutation."""

    def __init__(self, config: RunConfig, run_dir: Path, world: World) -> None:
        super().__init__(config, run_dir, world)
        self._seed = f"{config.seed}/{CURSOR}"
        with (run_dir / SFT_SAMPLES).open("rb") as file:
            self._offsets = np.cumsum([0, *map(len, file)])[:-1]

    def run(self) -> None:
        if not self._is_evaluated():
            self._evaluate_if_due()
        self.run_steps(self._batches())

    def _batches(self) -> Iterator[SerializedBatch]:
        rows, path = len(self._offsets), self._run_dir / SFT_SAMPLES
        while self.step < self._config.steps:
            start = self._cursors[CURSOR].next_ticket if self._cursors else 0
            end = start + min(rows, self._config.groups_per_step)
            offsets = (self._offsets[task_index(self._seed, number, rows)] for number in range(start, end))
            with waiting():
                groups = [SerializedGroup.of(next(read_dump(path, int(offset)))[2]) for offset in offsets]
            cursor = DataCursor(next_ticket=end, turn=0, in_flight=[])
            yield SerializedBatch(self.step + 1, [], groups, {CURSOR: cursor})

    def _set_up(self, config: RunConfig, world: World, checkpoint: Path | None) -> None:
        super()._set_up(supervised(config), world, checkpoint)

    def _learn(self, batch: SerializedBatch) -> dict[str, float]:
        metrics = self.learner.step(batch.groups, version=self.step)
        return {name: value for name, value in metrics.items() if name not in _RL_METRICS} | {
            "train/tokens": _trained_tokens(batch.groups),
            "train/epoch": batch.places[CURSOR].next_ticket / len(self._offsets),
        }

    def _record(self, batch: SerializedBatch, metrics: dict[str, float], seconds: float) -> None:
        super()._record(
            batch, metrics | {"train/tokens_per_second": metrics["train/tokens"] / seconds}, seconds
        )

    def _evaluate_if_due(self) -> None:
        if not self._evaluation_is_due() or not (path := self._run_dir / SFT_HELD_OUT).exists():
            return
        began, total, tokens = time.monotonic(), 0.0, 0
        rows = (SerializedGroup.of(group) for _, _, group in read_dump(path))
        while groups := list(itertools.islice(rows, HELD_OUT_BATCH)):
            count = _trained_tokens(groups)
            total, tokens = total + count * self.learner.cross_entropy(groups), tokens + count
        self._record_evaluation(self.step, {"eval/loss": total / tokens}, time.monotonic() - began)


def _trained_tokens(groups: list[SerializedGroup]) -> int:
    return sum(int(np.count_nonzero(mask != NO_LOSS)) for group in groups for mask in group.arrays["masks"])
