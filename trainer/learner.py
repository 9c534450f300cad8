"""One training step: the learner takes a batch of groups, updates the weights and returns metrics."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from envlib.config import TrainerConfig
from envlib.types.serialization import AnyGroup
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from modellib.deferred import loaded_module
from modellib.loading import pick_dtype
from modellib.moe_routers import Routers, is_moe, is_router
from trainer.algorithms.registry import configured
from trainer.batching.collate import CollatedMicroBatch, prefetched
from trainer.batching.micro_batches import DUMMY_SAMPLE, MicroBatch
from trainer.batching.samples import TrainingSample, sample_for_logprobs, training_samples
from trainer.distributed.dtensor import full_tensor
from trainer.distributed.fsdp_reset import reset_after_failure
from trainer.distributed.world import World
from trainer.model.activation_checkpointing import apply_activation_checkpointing
from trainer.model.cpu_layers import fuse_layers
from trainer.model.layers import compile_layers, decoder_layers
from trainer.model.logprobs import LogprobModel
from trainer.model.lora import adapter_off
from trainer.model.parallelize import shard, sum_partial_gradients
from trainer.model.weight_export import WeightExporter
from trainer.objective import MetricAccumulator, micro_batch_loss
from trainer.oom import MICRO_BATCH_TOKENS, is_out_of_memory, piece_bytes
from trainer.optimizer import clip_gradient, learning_rate, make_optimizer, save_optimizer_state
from trainer.teacher import Teacher

log = logging.getLogger("distaff")

T = TypeVar("T")
OldLogprobs = dict[TrainingSample, Tensor]
"""Each sample's log-probabilities under the weights at the start of the step."""

MIN_MICRO_BATCH_TOKENS = 128
"""After running out of memory, the micro-batch size is never halved to less than this."""


class Learner:
    """Owns the model and its optimizer, and trains the model on batches of scored groups.

    With several ranks, each rank has a learner, and all must make the same calls in the same order.

    Args:
        model: The policy, with fp32 master weights, or with its LoRA adapter already added. With several
            ranks it may come from `open_model`, and each rank then loads only its own shard.
        config: The `trainer` section of the run's config.
        reference: The starting model, for a KL penalty. It may also come from `open_model`. With LoRA, pass
            `model` itself: the reference is then the model with its adapter turned off.
        attention_window: The sliding window and attention sinks that the inference servers use.
        world: The process group. The default is a single rank on the model's device.
        teacher: The teacher, for on-policy distillation. Its model may also come from `open_model`.

    Example:
        learner = Learner(model, TrainerConfig(learning_rate=1e-6))
        metrics = learner.step(groups, version=0)
    """

    def __init__(
        self,
        model: Any,
        config: TrainerConfig,
        reference: Any = None,
        attention_window: AttentionWindow = FULL_ATTENTION,
        world: World | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.world = world = world or World(model.device)
        self.model, self.config, self.dtype = model, config, pick_dtype(config.dtype, world.device)
        self._algorithm = configured(config)
        self.routers = self._find_routers() if config.routing_replay else None
        self.micro_batch_tokens = config.micro_batch_tokens or MICRO_BATCH_TOKENS[world.device.type]
        self._policy = LogprobModel(
            model, self.dtype, config.prefix_tree, self.routers, attention_window, world
        )
        self._reference = self._policy if reference is model else None
        if reference is not None and reference is not model:
            self._reference = LogprobModel(
                reference, self.dtype, self._policy.uses_tree, None, attention_window, world, like=model
            )
            self._prepare(self._reference.requires_grad_(False))
        self._distillation, self._teacher = teacher.config if teacher else None, None
        if teacher and teacher.model is not None:
            self._teacher = LogprobModel(teacher.model, self.dtype, self._policy.uses_tree, world=world)
            self._prepare(self._teacher.requires_grad_(False))
        self._prepare(self._policy)
        self.optimizer = make_optimizer(model, config)
        self.exporter = WeightExporter(model, config, world)
        """Writes the weights to files, or gathers them in buckets for a weight update."""

    def step(self, groups: Sequence[AnyGroup], version: int) -> dict[str, float]:
        """Train on a batch, in `updates_per_step` optimizer updates, and return the step's metrics.

        `version` is the version of the current weights. Tokens that were sampled with another are stale.
        """
        count = min(self.config.updates_per_step, len(groups))
        updates = [self.samples(groups[index::count]) for index in range(count)]
        lr, initial_tokens = learning_rate(self.config, version), self.micro_batch_tokens
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr
        # The first update runs on the old weights, so it needs no separate forward pass for these.
        old_logprobs = [self._retry_on_oom(partial(self._old_logprobs, samples)) for samples in updates[1:]]
        accumulator, skipped = MetricAccumulator(), 0
        for samples, logprobs in zip(updates, [None, *old_logprobs], strict=True):
            loss, update_metrics = self._retry_on_oom(partial(self.backward, samples, version, logprobs))
            accumulator.merge(update_metrics)
            grad_norm = clip_gradient(self.optimizer, self.config.max_grad_norm)
            if grad_norm.isfinite():
                self.optimizer.step()
                accumulator.add("train/loss", loss)
                accumulator.add("train/grad_norm", grad_norm)
            else:
                log.warning("an optimizer update was skipped, because its gradient is not finite")
                skipped += 1
            self.optimizer.zero_grad()
        metrics, counts = accumulator.result(self.world)
        metrics |= {"train/fresh_tokens": counts["train/logprob_gap"], "train/learning_rate": lr}
        if self.micro_batch_tokens < initial_tokens:
            metrics["train/micro_batch_tokens"] = self.micro_batch_tokens
        return metrics | ({"train/skipped_updates": skipped} if skipped else {})

    def cross_entropy(self, groups: Sequence[AnyGroup]) -> float:
        """Return the mean negative log-probability of the groups' trained tokens, without training."""
        samples = training_samples(groups, "grpo", "token")
        logprobs = self._retry_on_oom(partial(self._old_logprobs, samples))
        return -torch.cat([logprobs[sample] for sample in samples]).double().mean().item()

    def compute_logprobs(self, tokens: list[int], start: int, temperature: float) -> list[float]:
        """Return the log-probabilities of `tokens[start:]`, as a training step would compute them."""
        micro_batch = MicroBatch([sample_for_logprobs(tokens, start, temperature)])
        with torch.compiler.set_stance("force_eager") if self._compiles() else nullcontext():
            return self._policy.logprobs(micro_batch).tolist()

    def weights(self, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return a full copy of the trained parameters on rank 0. For a large model, use `exporter`."""
        parameters = self.model.named_parameters()
        trained = ((name, full_tensor(weight)) for name, weight in parameters if weight.requires_grad)
        return {name: tensor.to(device, dtype) for name, tensor in trained if self.world.rank == 0}

    def save_optimizer_state(self, folder: Path) -> None:
        save_optimizer_state(folder, self.model, self.optimizer, self.world, piece_bytes(self.config))

    def samples(self, groups: Sequence[AnyGroup]) -> list[TrainingSample]:
        """Turn the groups of one optimizer update into training samples."""
        config = self.config
        return training_samples(
            groups,
            config.algorithm,
            config.aggregation,
            config.routing_replay,
            config.aggregation_constant,
            self._algorithm.advantage,
            config.turn_discount,
        )

    def plan(self, samples: list[TrainingSample]) -> list[MicroBatch]:
        """Return this rank's micro-batches. The same samples always give the same plan."""
        micro_steps = self._policy.micro_steps(samples, self.micro_batch_tokens)
        return [micro_step[self.world.dp_rank] for micro_step in micro_steps]

    def micro_batches(self, samples: list[TrainingSample]) -> Iterator[CollatedMicroBatch]:
        """Yield the micro-batches of `plan`. A thread collates the next one while the caller works."""
        return prefetched(self._policy.prepare, self.plan(samples))

    def backward(
        self, samples: list[TrainingSample], version: int, old_logprobs: OldLogprobs | None = None
    ) -> tuple[Tensor, MetricAccumulator]:
        """Accumulate one update's gradient over its micro-batches, and return its loss and metrics."""
        total_loss, metrics = torch.zeros((), device=self.world.device), MetricAccumulator()

        def loss_fn(
            samples: list[TrainingSample],
            ref_logprobs: Tensor | None,
            teacher_logprobs: Tensor | None,
            logprobs: Tensor,
            entropy: Tensor,
        ) -> Tensor:
            loss = micro_batch_loss(
                self.config,
                samples,
                version,
                metrics,
                logprobs=logprobs,
                entropy=entropy,
                old_logprobs=torch.cat([old_logprobs[s] for s in samples]) if old_logprobs else None,
                ref_logprobs=ref_logprobs,
                loss=self._algorithm.loss,
                teacher=self._distillation,
                teacher_logprobs=teacher_logprobs,
            )
            total_loss.add_(loss.detach())
            return loss * self.world.dp_size  # FSDP averages the ranks' gradients, and the loss is a sum

        for micro_batch in self.micro_batches(samples):
            frozen = self._ref_logprobs(micro_batch), self._teacher_logprobs(micro_batch)
            self._policy.backward(micro_batch, partial(loss_fn, micro_batch.samples, *frozen))
        sum_partial_gradients(self.model, self.world)
        return self.world.all_reduce(total_loss), metrics

    def _old_logprobs(self, samples: list[TrainingSample]) -> OldLogprobs:
        local: OldLogprobs = {}
        for micro_batch in self.micro_batches(samples):
            local |= _split_by_sample(self._policy.logprobs(micro_batch), micro_batch.samples)
        if self.world.dp_size == 1:
            return local
        # Every rank gets the values of all samples, because a retry with smaller micro-batches would assign
        # the samples to other ranks.
        samples = [*samples, DUMMY_SAMPLE]
        values = torch.zeros(sum(len(sample.loss_positions) for sample in samples), device=self.world.device)
        gathered = _split_by_sample(values, samples)
        for sample in local.keys() - {DUMMY_SAMPLE}:
            gathered[sample].copy_(local[sample])
        self.world.all_reduce(values)
        return gathered

    def _ref_logprobs(self, micro_batch: CollatedMicroBatch) -> Tensor | None:
        """The reference model chooses its own experts, even with routing replay."""
        if self._reference is None:
            return None
        with adapter_off(self.model) if self._reference is self._policy else nullcontext():
            return self._reference.logprobs(replace(micro_batch, experts=None))

    def _teacher_logprobs(self, micro_batch: CollatedMicroBatch) -> Tensor | None:
        if self._teacher is None:
            return None
        layout = micro_batch.layout if self._teacher.uses_tree else None
        return self._teacher.logprobs(replace(micro_batch, layout=layout, experts=None))

    def _retry_on_oom(self, compute: Callable[[], T]) -> T:
        """Call `compute`. If any rank runs out of memory, all retry with micro-batches of half the size."""
        votes = self.world.votes
        while True:
            try:
                result = compute()
                votes.confirm()
                return result
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and votes.can_abandon):
                    raise
                votes.abandon()
                if self.micro_batch_tokens < 2 * MIN_MICRO_BATCH_TOKENS:
                    raise
            for logprob_model in dict.fromkeys([self._policy, self._reference, self._teacher]):
                reset_after_failure(logprob_model)
            self.optimizer.zero_grad()
            gc.collect()
            self.micro_batch_tokens //= 2
            log.warning(
                "out of memory, so trainer.micro_batch_tokens is %d from now on", self.micro_batch_tokens
            )

    def _find_routers(self) -> Routers:
        """`Routers` probes each router, so a model on the meta device loads their weights temporarily."""
        with ExitStack() as stack:
            for path, module in self.model.named_modules():
                if self.model.device.type == "meta" and is_router(module):
                    stack.enter_context(loaded_module(self.model, path, self.world.device))
            return Routers(self.model)

    def _prepare(self, logprob_model: LogprobModel) -> None:
        """Apply compilation or layer fusion, activation checkpointing and sharding, as configured."""
        model = logprob_model.model
        if self._compiles():
            compile_layers(model)
            logprob_model.head.compile()
        elif logprob_model.uses_tree and self.dtype == torch.float32 and self.world.world_size == 1:
            probe = MicroBatch([sample_for_logprobs([*range(10, 18)], 1, 1.0)])
            fuse_layers(model, partial(logprob_model.logprobs, probe))
        if self.config.gradient_checkpointing and logprob_model is self._policy:
            apply_activation_checkpointing(model, self.routers, self.config.checkpointed_layers)
        if self.world.world_size > 1:
            shard(logprob_model, self.world, self.dtype)
        elif self.world.device.type == "cpu":
            # A tied embedding can add its sparse gradient to the LM head's, which saves a dense matrix.
            embedding = model.get_input_embeddings()
            embedding.sparse = embedding.weight is model.get_output_embeddings().weight

    def _compiles(self) -> bool:
        on_gpu = self.world.device.type == "cuda" and bool(decoder_layers(self.model))
        return self.config.compiles(on_gpu, self._policy.uses_tree, is_moe(self.model))


def _split_by_sample(values: Tensor, samples: list[TrainingSample]) -> OldLogprobs:
    """Split a tensor of [trained tokens] into one view for each sample."""
    return dict(zip(samples, values.split([len(sample.loss_positions) for sample in samples]), strict=True))
