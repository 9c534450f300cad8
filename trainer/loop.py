"""The training loop: lease a batch, learn from it, publish the weights, evaluate, checkpoint."""

import logging
import time
from contextlib import closing
from pathlib import Path

import torch

from envlib.config import RunConfig
from envlib.errors import DistaffError
from envlib.pretrained import load_tokenizer, model_folder
from envlib.protocol import TrainerInfo
from envlib.rundir import checkpoint_path, exclusive, list_checkpoints
from envlib.transport import inference_server
from modellib.heap import release_free_memory
from modellib.loading import load_model, pick_device, vocab_size
from trainer import checkpoints
from trainer.client import RolloutClient
from trainer.ending import Ending, explain_empty_batch
from trainer.learner import Learner
from trainer.metrics import MetricsLog, batch_metrics
from trainer.publisher import swap_weights

log = logging.getLogger("distaff")

TASKS_PER_GROUP = 16


def train(config: RunConfig, run_dir: Path | None = None) -> None:
    """Without a run directory, the trainer works in the rollout API's."""
    model_folder(config.required_model())  # a wrong name is reported before any wait
    pick_device(config.trainer.device)
    api = RolloutClient(config.api_url, config.wait_timeout)
    run_dir = run_dir or api.run_dir()
    with exclusive(run_dir, "trainer"), closing(Training(config, run_dir, api)) as training:
        try:
            ending = training.run()
        except torch.OutOfMemoryError:
            raise DistaffError("the GPU ran out of memory. Lower trainer.micro_batch_tokens") from None
    api.finish(ending.reason)
    if ending.failed:
        raise DistaffError(ending.reason)
    log.info("%s The run is in %s", ending.reason, run_dir)


class Training:
    def __init__(self, config: RunConfig, run_dir: Path, api: RolloutClient) -> None:
        self._config, self._run_dir, self._api = config.trainer, run_dir, api
        self._name = config.required_model()
        self._server = inference_server(config.inference_url, config.wait_timeout, config.wait_timeout)
        latest = next(reversed(list_checkpoints(run_dir)), None)
        self.step = checkpoints.read_step(latest, self._name) if latest else 0
        device = pick_device(config.trainer.device)
        model = load_model(str(latest or self._name), device, torch.float32)
        reference = load_model(self._name, device, torch.float32) if config.trainer.kl_coef else None
        self._tokenizer = load_tokenizer(self._name)
        self._learner = Learner(model, config.trainer, reference)
        if latest:
            checkpoints.load_optimizer(latest, model, self._learner.optimizer)
        api.register(self._info(config))
        self._metrics = MetricsLog(run_dir, self.step, config)
        log.info("training %s on %s from step %d", self._name, device, self.step)

    def run(self) -> Ending:
        config = self._config
        self._publish(evaluate=self.step == 0)  # at step 0 too: the server may hold another run's weights
        if self.step == 0:
            self._evaluate()
        ending = Ending(f"All {config.steps} steps are done.")
        while self.step < config.steps:
            began = time.monotonic()
            batch = self._api.lease(self.step + 1)
            if not batch.groups:
                first = next((line["train/reward"] for line in self._metrics.lines if line["step"]), None)
                ending = explain_empty_batch(batch.outcomes, first)
                break
            leased = time.monotonic()
            metrics = batch_metrics(batch) | self._learner.step(batch.groups, version=self.step)
            release_free_memory()
            trained = time.monotonic()
            self.step += 1
            evaluate = self.step % config.eval_every == 0 or self.step == config.steps
            self._publish(evaluate)
            self._record(metrics | {"time/wait": leased - began, "time/train": trained - leased}, began)
            if evaluate:
                self._evaluate()
            if self.step % config.checkpoint_every == 0:
                self._checkpoint()
        self._wrap_up()
        return ending

    def close(self) -> None:
        self._metrics.close()

    def _publish(self, evaluate: bool) -> None:
        swap_weights(
            self._server, self._learner.model, self._learner.dtype, self.step, self._run_dir / "weights"
        )
        self._api.published(self.step, evaluate)

    def _record(self, metrics: dict[str, float], began: float) -> None:
        seconds = time.monotonic() - began
        speed = {"time/step": seconds, "train/tokens_per_second": metrics["train/sampled_tokens"] / seconds}
        self._metrics.record(self.step, metrics | speed)
        log.info("step %d: reward %.3f, %.1f s", self.step, metrics["train/reward"], seconds)

    def _evaluate(self) -> None:
        """The weights stay as they are until every environment has reported."""
        began, results = time.monotonic(), self._api.evaluation(self.step)
        self._metrics.record(self.step, results | {"time/eval": time.monotonic() - began})
        log.info("step %d: %s", self.step, results or "no environment has held-out tasks")

    def _checkpoint(self) -> None:
        model, optimizer = self._learner.model, self._learner.optimizer
        checkpoints.save(self._run_dir, self.step, self._name, model, self._tokenizer, optimizer)
        self._api.commit(self.step)
        checkpoints.prune(self._run_dir, self._config.keep_checkpoints)

    def _wrap_up(self) -> None:
        """However the run ends, its last weights are saved and evaluated."""
        if self.step and not checkpoint_path(self._run_dir, self.step).exists():
            self._checkpoint()
        if not any("time/eval" in line for line in self._metrics.lines if line["step"] == self.step):
            self._api.published(self.step, evaluate=True)
            self._evaluate()

    def _info(self, config: RunConfig) -> TrainerInfo:
        own = config.trainer
        return TrainerInfo(
            model=self._name,
            vocab_size=vocab_size(self._learner.model),
            step=self.step,
            steps=own.steps,
            groups_per_step=own.groups_per_step,
            max_tasks_per_step=own.max_tasks_per_step or TASKS_PER_GROUP * own.groups_per_step,
            max_staleness=config.max_staleness,
            envs=max(1, len(config.env)),
        )
