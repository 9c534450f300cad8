"""Repeatable training on a dump from `process`, with no inference server, rollout API or environment."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError
from envlib.storage.dumps import read_dump
from envlib.storage.history import refuse_changes, warnings_of
from envlib.storage.run_dir import SFT_SAMPLES, STORE, lock_run_dir
from envlib.types.batch_stream import SerializedBatch
from envlib.types.serialization import SerializedGroup
from modellib.loading import vocab_size
from trainer.algorithms.registry import check_user_functions
from trainer.checkpoint.dump_position import DumpReader
from trainer.distributed.rank_info import RankInfo
from trainer.distributed.world import World
from trainer.loop import TrainingLoop
from trainer.signals import waiting
from trainer.workers import leading_rank

log = logging.getLogger("distaff")


def replay(
    config: RunConfig, dump: Path, run_dir: Path, rank_info: RankInfo | None, allow_changes: bool = False
) -> None:
    """Train on the dump until it ends or `trainer.steps` are done. The same command resumes the run."""
    # Report a missing model name or an unreadable dump before anything is loaded.
    config.required_model()
    check_user_functions(config)
    next(read_dump(dump), None)
    if (run_dir / STORE).exists():
        raise DistaffError(f"{run_dir} holds a run that samples its own rollouts. Give another --run-dir")
    if (run_dir / SFT_SAMPLES).exists():
        raise DistaffError(f"{run_dir} holds a supervised run. Give another --run-dir")
    if config.trainer.best_metric:
        raise DistaffError(
            "a replay evaluates nothing, so it has no best checkpoint. Remove trainer.best_metric"
        )
    with leading_rank(config, rank_info) as world:
        if world is None:
            return
        with lock_run_dir(run_dir, "trainer"):
            loop = _ReplayLoop(config, dump, run_dir, world, allow_changes)
            with loop.saving_on_stop():
                loop.run_steps(itertools.islice(loop.batches(), max(0, config.trainer.steps - loop.step)))
    if not loop.step:
        raise DistaffError(f"{dump} has no group whose rewards differ, so there is nothing to learn from")
    log.info("%d steps are done. The run is in %s", loop.step, run_dir)


class _ReplayLoop(TrainingLoop):
    """Trains on a dump, and records with each checkpoint how much of the dump it covers."""

    def __init__(
        self, config: RunConfig, dump: Path, run_dir: Path, world: World, allow_changes: bool
    ) -> None:
        self._dump, self._allow_changes = dump, allow_changes
        self._has_teacher = config.teacher.enabled
        super().__init__(config, run_dir, world, allow_changes)
        for text in warnings_of(self._reader.changes, run_dir):
            log.warning("%s", text)
        if self.step:
            self._reader.save(self.step)

    def batches(self) -> Iterator[SerializedBatch]:
        """Yield the dump's remaining groups in batches, of which the last may be short."""
        while True:
            with waiting():
                batch = self._read_batch()
            if not batch.groups:
                break
            self._reader.mark()
            yield batch
        if batch.outcomes:
            log.info("the last %d groups have equal rewards, so they are not trained on", len(batch.outcomes))

    def _read_batch(self) -> SerializedBatch:
        """A group whose rewards are all equal is counted in its step's metrics, but is not trained on."""
        batch, routers = SerializedBatch(self.step + 1, [], [], {}), self.learner.routers
        for line, group in self._reader:
            try:
                group.check(vocab_size(self.learner.model), routers.shape if routers else None)
            except ValueError as error:
                problem = f"{self._dump}, line {line}: {error}"
                raise DistaffError(f"{problem}. Is the dump from another model?") from None
            serialized = SerializedGroup.of(group)
            outcome = serialized.outcome(group.env or "dump", 0)
            if group.has_signal() or self._has_teacher:
                batch.groups.append(serialized)
            else:
                outcome.dropped = "no_signal"
            batch.outcomes.append(outcome)
            if len(batch.groups) == self._config.groups_per_step:
                break
        return batch

    def _set_up(self, config: RunConfig, world: World, checkpoint: Path | None) -> None:
        self._reader = DumpReader(self._dump, self._run_dir, self.step, config.trainer.groups_per_step)
        refuse_changes(self._run_dir, self._reader.changes, self._allow_changes)
        super()._set_up(config, world, checkpoint)

    def _write_checkpoint(self) -> None:
        self._reader.save(self.step)
        super()._write_checkpoint()
