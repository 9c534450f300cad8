"""The loss of one micro-batch under the configured algorithm, and the metrics that are computed with it."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from envlib.config import TeacherConfig, TrainerConfig
from trainer.algorithms.importance import importance_weights
from trainer.algorithms.losses import LossFn, LossInputs, kl
from trainer.algorithms.registry import ALGORITHMS
from trainer.batching.collate import to_device
from trainer.batching.micro_batches import DUMMY_SAMPLE
from trainer.batching.samples import TrainingSample
from trainer.distributed.world import World


class MetricAccumulator:
    """Running means of named metrics. The sums stay on the device, so adding never blocks the host."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        self.sums[name].append(torch.stack([values.detach().double().where(mask, 0).sum(), mask.sum()]))

    def merge(self, other: "MetricAccumulator") -> None:
        for name, sums in other.sums.items():
            self.sums[name] += sums

    def result(self, world: World) -> tuple[dict[str, float], dict[str, float]]:
        """Return each metric's mean over all ranks, and its count. Every rank must have the same names."""
        names = sorted(self.sums)
        local_sums = torch.stack([torch.stack(self.sums[name]).sum(0) for name in names])
        sums = world.all_reduce(local_sums).tolist()
        means = {name: total / count for name, (total, count) in zip(names, sums, strict=True) if count}
        return means, {name: count for name, (_, count) in zip(names, sums, strict=True)}


def micro_batch_loss(
    config: TrainerConfig,
    samples: list[TrainingSample],
    version: int,
    metrics: MetricAccumulator,
    *,
    logprobs: Tensor,
    entropy: Tensor,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    loss: LossFn | None = None,
    teacher: TeacherConfig | None = None,
    teacher_logprobs: Tensor | None = None,
) -> Tensor:
    """Return this micro-batch's share of the update's loss, and add its metrics to `metrics`.

    The tensors are [trained tokens], sample after sample. `old_logprobs` is `None` in the first update of a
    step, when the weights have not changed yet. `version` is the weight version at the start of the step.
    `loss` replaces the algorithm's own function. With a `teacher` but no `teacher_logprobs`, the samples
    hold those values.
    """
    lengths = [len(sample.loss_positions) for sample in samples]

    def per_token(field: str) -> Tensor:
        """Concatenate a field that holds one number for each sample, or one for each trained token."""
        values = [np.broadcast_to(getattr(sample, field), sample.loss_positions.shape) for sample in samples]
        return to_device(np.concatenate(values).astype(np.float32), logprobs.device)

    old_logprobs = logprobs.detach() if old_logprobs is None else old_logprobs
    rollout_logprobs, weights = per_token("rollout_logprobs"), per_token("weight")
    reported, trained = ~rollout_logprobs.isnan(), weights > 0
    filled = rollout_logprobs.where(reported, old_logprobs)  # which gives an importance weight of 1
    sample_index = to_device(np.repeat(np.arange(len(samples)), lengths), logprobs.device)
    mode, bounds = config.importance_sampling, (config.importance_low, config.importance_high)
    importance = importance_weights(old_logprobs - filled, sample_index, mode, *bounds)
    advantages = per_token("advantage")
    if teacher:
        # On-policy distillation: the policy gradient of this advantage is that of the reverse KL per token.
        teacher_logprobs = per_token("teacher_logprobs") if teacher_logprobs is None else teacher_logprobs
        advantages = teacher.reward_coef * advantages + teacher.coef * (teacher_logprobs - old_logprobs)
        metrics.add("train/teacher_kl", old_logprobs - teacher_logprobs, trained)
    inputs = LossInputs(
        logprobs=logprobs,
        old_logprobs=old_logprobs,
        rollout_logprobs=filled,
        advantages=advantages,
        sample_index=sample_index,
        clip_low=config.clip_low,
        clip_high=config.clip_high,
        ref_logprobs=ref_logprobs,
        importance_weights=importance.weights,
        teacher_logprobs=teacher_logprobs,
    )
    outputs = (loss or ALGORITHMS[config.algorithm].loss)(inputs)
    losses = outputs.loss
    if ref_logprobs is not None:
        divergence = kl(logprobs, ref_logprobs, config.kl_estimator)
        losses = losses + config.kl_coef * divergence
        metrics.add("train/kl", divergence, trained)

    mismatch, fresh = (old_logprobs - rollout_logprobs).abs(), per_token("versions") == version
    metrics.add("train/logprob_gap", mismatch, reported & fresh)
    metrics.add("train/logprob_gap_stale", mismatch, reported & ~fresh)
    metrics.add("train/entropy", entropy, trained)
    metrics.add("train/clip_fraction", outputs.clipped, trained)
    if mode != "none":
        name = "train/importance_masked" if mode.endswith("mask") else "train/importance_truncated"
        metrics.add(name, importance.outside, trained)
    for sample in samples if config.routing_replay else []:
        routed = 0 if sample.routed_experts is None else len(sample.routed_experts)
        replayed = torch.arange(len(sample.input_ids), device=logprobs.device) < routed
        metrics.add("train/replayed_share", replayed, torch.full_like(replayed, sample is not DUMMY_SAMPLE))
    return (losses * weights).sum()
