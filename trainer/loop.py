"""The training loop: take a batch, learn from it, publish the weights, evaluate and save a checkpoint.

`TrainingLoop.run_steps` is the loop, over any source of batches. `OnlineTrainingLoop` feeds it from the
rollout API, and `trainer.offline` feeds it from a file.
"""

import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.pretrained import load_tokenizer, model_folder
from envlib.storage.run_dir import checkpoint_path, checkpoint_step, list_checkpoints, lock_run_dir
from envlib.types.batch_stream import SerializedBatch
from envlib.types.protocol import TrainerInfo
from modellib.heap import release_free_memory
from modellib.loading import vocab_size
from trainer.algorithms.registry import check_user_functions
from trainer.api_client import RolloutClient
from trainer.checkpoint import save_load as checkpoints
from trainer.checkpoint.integrity import latest_intact_checkpoint
from trainer.checkpoint.resume import Resumption
from trainer.checkpoint.selection import best_step, held_out_value
from trainer.distributed.rank_info import RankInfo
from trainer.distributed.world import World
from trainer.early_stop import RewardHistory, StopReason, explain_empty_batch, explain_last_step
from trainer.monitoring.metrics import MetricsLog, batch_metrics
from trainer.signals import Stopped, deferring_signals
from trainer.teacher import ServedTeacher, connect_teacher
from trainer.weight_sync.mismatch import MismatchMonitor
from trainer.weight_sync.publisher import Publisher
from trainer.weight_sync.servers import ServerGroup
from trainer.workers import build_learner, leading_rank, stop_workers

log = logging.getLogger("distaff")

TASKS_PER_GROUP = 16
"""By default, a step may try this many tasks for each group that its batch needs."""


class TrainingLoop:
    """Trains on a source of batches on rank 0, starting from the run directory's last good checkpoint.

    This class needs no other process, so it neither publishes weights nor evaluates.
    `OnlineTrainingLoop` adds both.
    """

    def __init__(self, config: RunConfig, run_dir: Path, world: World, allow_changes: bool = False) -> None:
        self._served_teacher: ServedTeacher | None = connect_teacher(config)
        self._config, self._run_dir, self._model_name = config.trainer, run_dir, config.required_model()
        checkpoint = latest_intact_checkpoint(run_dir)
        self._resumption = Resumption(config, run_dir, checkpoint, allow_changes)
        self.step = self._resumption.step
        """The number of finished steps, which is also the version of the current weights."""
        self._cursors = checkpoints.read_data_cursors(checkpoint) if checkpoint else {}
        self._set_up(config, world, checkpoint)
        for change in checkpoints.schedule_changes(checkpoint, self.learner) if checkpoint else []:
            log.warning("the learning rate schedule has changed since the checkpoint: %s", change)
        self._resumption.record()
        self._metrics = MetricsLog(run_dir, self.step, config)

    def run_steps(self, batches: Iterable[SerializedBatch]) -> None:
        """Take one training step on each batch, and save the final weights."""
        for batch in batches:
            began = time.monotonic()
            metrics = self._learn(batch)
            self.step, self._cursors = self.step + 1, batch.places
            try:
                self._publish_weights(metrics)
            except (DistaffError, Stopped):
                # The run ends if no server accepts the weights, but the step itself is valid and is kept.
                self._record(batch, metrics, time.monotonic() - began)
                self.save()
                raise
            self._record(batch, metrics, time.monotonic() - began)
            self._evaluate_if_due()
            if self.step % self._config.checkpoint_every == 0:
                self.save()
            del batch  # frees its memory before the next batch arrives
        self.save()

    def save(self) -> None:
        """Write a checkpoint, unless the current step already has one."""
        if self.step and not checkpoint_path(self._run_dir, self.step).exists():
            self._write_checkpoint()

    def close(self) -> None:
        self._metrics.close()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Train inside this block, so that a stop signal or another process's failure loses no step."""
        with closing(self), deferring_signals():
            try:
                yield
            except Stopped as stop:
                self.save()
                stop_workers(self.learner.world)
                log.info("stopped, and saved at step %d. The same command resumes the run", self.step)
                sys.exit(stop.exit_status)
            except Unreachable:
                self.save()  # another process has failed, so the steps so far are valid
                raise
        stop_workers(self.learner.world)

    def _set_up(self, config: RunConfig, world: World, checkpoint: Path | None) -> None:
        self._tokenizer = load_tokenizer(self._model_name)
        self.learner = build_learner(config, world, checkpoint)

    def _learn(self, batch: SerializedBatch) -> dict[str, float]:
        groups = self._served_teacher.score(batch.groups) if self._served_teacher else batch.groups
        return batch_metrics(batch) | self.learner.step(groups, version=self.step)

    def _publish_weights(self, metrics: dict[str, float]) -> None:
        """Send the new weights to the inference servers, if any, and add the timings to `metrics`."""

    def _record(self, batch: SerializedBatch, metrics: dict[str, float], seconds: float) -> None:
        self._metrics.record(self.step, metrics | {"time/step": seconds})
        loss, norm = metrics.get("train/loss", math.nan), metrics.get("train/grad_norm", math.nan)
        log.info("step %d: loss %.4g, gradient norm %.4g", self.step, loss, norm)

    def _evaluate_if_due(self) -> None:
        """Evaluate the new weights in the environments, if any."""

    def _evaluation_is_due(self) -> bool:
        return self.step % self._config.eval_every == 0 or self.step == self._config.steps

    def _is_evaluated(self) -> bool:
        last = self._metrics.last
        return last.get("step") == self.step and "time/eval" in last and not last.get("eval/staleness")

    def _record_evaluation(self, step: int, results: dict[str, float], seconds: float) -> None:
        """Log held-out results. If they are the best so far, save the weights that earned them."""
        if (metric := self._config.best_metric) and held_out_value(results, metric) is None:
            problem = f"the evaluation of step {step} has no '{metric}', which trainer.best_metric names"
            problem += f". It has: {', '.join(results) or 'no metrics'}"
            if not step:
                raise DistaffError(problem)
            log.warning("%s", problem)
        self._metrics.record(step, results | {"time/eval": seconds})
        log.info("step %d: %s", step, results or "no environment has held-out tasks")
        if self._best_step() == step:
            self.save()

    def _best_step(self) -> int | None:
        metric, mode = self._config.best_metric, self._config.best_mode
        return best_step(self._run_dir, metric, mode, self.step or None) if metric else None

    def _write_checkpoint(self) -> None:
        run_dir = self._run_dir
        checkpoints.save(run_dir, self.step, self._model_name, self.learner, self._tokenizer, self._cursors)
        checkpoints.prune(run_dir, self._config.keep_checkpoints, self._best_step())


class OnlineTrainingLoop(TrainingLoop):
    """Online RL: batches come from the rollout API, and each step's weights go to the inference servers."""

    def __init__(
        self,
        config: RunConfig,
        run_dir: Path,
        api: RolloutClient,
        servers: ServerGroup,
        world: World,
        allow_changes: bool = False,
    ) -> None:
        self._api, self._servers, self._wait_seconds = api, servers, 0.0
        self._stop_reason: StopReason | None = None
        self._evaluation_step: int | None = None
        """The step at which the evaluation began that is in progress while training goes on, if one is."""
        super().__init__(config, run_dir, world, allow_changes)
        self._rewards = RewardHistory(self._metrics.lines)
        log.info("training %s on %s from step %d", self._model_name, world.device, self.step)

    def run(self) -> StopReason:
        """Train until all steps are done or a batch comes back empty, and return why the run ended."""
        self._update_servers()  # also at step 0, because a server may hold another run's weights
        evaluate = self._evaluation_is_overdue()
        self._api.published(self.step, evaluate)
        if evaluate:
            self._finish_evaluation(self.step)
        self.run_steps(self._leased_batches())
        if self._evaluation_step is not None:
            self._finish_evaluation(self.step)
        if not self._is_evaluated():  # the final weights are evaluated even if the run ends early
            self._api.published(self.step, evaluate=True)
            self._finish_evaluation(self.step)
        return self._stop_reason or explain_last_step(self._config.steps, self._rewards)

    def _leased_batches(self) -> Iterator[SerializedBatch]:
        while self.step < self._config.steps:
            began = time.monotonic()
            batch = self._api.lease_serialized(self.step + 1, self._publisher.sync_servers)
            if not batch.groups:
                self._stop_reason = explain_empty_batch(
                    batch.outcomes, self._metrics.first_reward, self._rewards
                )
                return
            self._wait_seconds = time.monotonic() - began
            yield batch
            del batch  # frees its memory before the next batch arrives

    def _set_up(self, config: RunConfig, world: World, checkpoint: Path | None) -> None:
        self._servers.claim_memory(world.device)
        super()._set_up(config, world, checkpoint)
        weights_dir = self._run_dir / "weights"
        self._publisher = Publisher(config, self._servers, self.learner, self._tokenizer, weights_dir)
        # Tokens from before a restart were sampled with weights that this process has to train again, so
        # the mismatch check skips the steps that may hold them.
        status = self._api.status()
        first_checked_step = status.leased_step + 2 if any(status.counts.values()) else 1
        self._mismatch = MismatchMonitor(config.trainer, first_checked_step)
        self._api.register(self._trainer_info(config))

    def _learn(self, batch: SerializedBatch) -> dict[str, float]:
        began = time.monotonic()
        with self._publisher.servers_asleep():
            metrics = super()._learn(batch)
            release_free_memory()
        self._mismatch.check(self.step + 1, metrics, self._publisher.fp32)
        return metrics | {"time/wait": self._wait_seconds, "time/train": time.monotonic() - began}

    def _publish_weights(self, metrics: dict[str, float]) -> None:
        if self._evaluation_step is not None and not self._api.status().evaluating:
            self._finish_evaluation(self.step - 1)  # the servers still hold that step's weights
        metrics |= self._update_servers()
        if self._evaluation_step is None and self._evaluation_is_due():
            self._evaluation_step = self.step
        self._api.published(self.step, self._evaluation_step is not None, self._evaluation_step)

    def _update_servers(self) -> dict[str, float]:
        status = self._api.status()
        self._publisher.may_abort = not status.atropos_envs
        skipped = {f"skipped/{env}": count for env, count in status.skipped.items()}
        return self._publisher.publish(self.step) | skipped

    def _record(self, batch: SerializedBatch, metrics: dict[str, float], seconds: float) -> None:
        seconds += self._wait_seconds
        speed = {"time/step": seconds, "train/tokens_per_second": metrics["train/sampled_tokens"] / seconds}
        self._metrics.record(self.step, metrics | speed, [group.metadata for group in batch.groups])
        log.info("step %d: reward %.3f, %.1f s", self.step, metrics["train/reward"], seconds)
        self._rewards.record(self._metrics.last)

    def _evaluate_if_due(self) -> None:
        began = self._evaluation_step
        if began is not None and self.step >= min(began + self._config.eval_staleness, self._config.steps):
            self._finish_evaluation(self.step)

    def _evaluation_is_overdue(self) -> bool:
        """Whether the run was stopped before the latest evaluation that was due had finished."""
        since_due = self.step % self._config.eval_every
        later_lines = (line for line in self._metrics.lines if line["step"] >= self.step - since_due)
        may_be_lost = since_due <= self._config.eval_staleness
        return may_be_lost and not any("time/eval" in line for line in later_lines)

    def _finish_evaluation(self, version: int) -> None:
        """Wait for every environment's evaluation, and log it under `version`, which the servers hold."""
        step = version if self._evaluation_step is None else self._evaluation_step
        began, results = time.monotonic(), self._api.evaluation(step, self._publisher.sync_servers)
        results |= {"eval/staleness": version - step} if self._config.eval_staleness else {}
        self._evaluation_step = None
        self._record_evaluation(version, results, time.monotonic() - began)

    def _write_checkpoint(self) -> None:
        super()._write_checkpoint()
        recent = list_checkpoints(self._run_dir)[
            -self._config.keep_checkpoints :
        ]  # without an older best one
        self._api.commit(self.step, oldest=checkpoint_step(recent[0]))

    def _trainer_info(self, config: RunConfig) -> TrainerInfo:
        trainer = config.trainer
        # These settings need environments that track weight versions. With LoRA, each request must name the
        # adapter. With colocation, putting a server to sleep aborts its completions.
        settings = {"trainer.lora_rank": trainer.lora_rank, "inference.colocate": config.inference.colocate}
        return TrainerInfo(
            model=self._model_name,
            earlier_models=self._resumption.earlier_models,
            vocab_size=vocab_size(self.learner.model),
            step=self.step,
            steps=trainer.steps,
            groups_per_step=trainer.groups_per_step,
            max_tasks_per_step=trainer.max_tasks_per_step or TASKS_PER_GROUP * trainer.groups_per_step,
            max_staleness=config.max_staleness,
            envs=max(1, len(config.env)),
            route_shape=self.learner.routers.shape if self.learner.routers else None,
            places=self._cursors,
            needs_labels=next((key for key, enabled in settings.items() if enabled), None),
            checkpoint_every=min(trainer.checkpoint_every, trainer.steps),
            wandb_project=config.wandb.project or "distaff",
            has_teacher=config.teacher.enabled,
        )


def train(
    config: RunConfig,
    run_dir: Path | None = None,
    supervised: bool = False,
    rank_info: RankInfo | None = None,
    allow_changes: bool = False,
) -> None:
    """Run one trainer process of an online run. Rank 0 runs the loop, and the others are its workers.

    Without `run_dir`, the trainer uses the rollout API's run directory. `supervised` says that the launcher
    restarts any inference server that fails.
    """
    check_user_functions(config)
    model_folder(config.required_model())  # reports a wrong model name before waiting for other processes
    with leading_rank(config, rank_info) as world:
        if world is None:
            return
        api, servers = RolloutClient(config.api_url, config.wait_timeout), ServerGroup(config, supervised)
        run_dir = run_dir or Path(api.status().run_dir)
        with lock_run_dir(run_dir, "trainer"):
            training = OnlineTrainingLoop(config, run_dir, api, servers, world, allow_changes)
            with training.saving_on_stop():
                stop_reason = training.run()
                api.finish(stop_reason.reason, training.step)
    if stop_reason.failed:
        raise DistaffError(stop_reason.reason)
    log.info("%s The run is in %s", stop_reason.reason, run_dir)
