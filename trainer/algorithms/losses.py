"""Policy-gradient losses and KL estimators, for each token.

`ppo`, `gspo` and `cispo` are the `LossFn`s that the trainer calls. The functions below them hold the
formulas, and take plain tensors with the meanings that `LossInputs` gives them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from envlib.config import Estimator

DUAL_CLIP = 3.0
"""With a negative advantage, a token's loss stops growing once its ratio exceeds this."""
IMPORTANCE_CAP = 2.0
"""The upper bound of the importance weight that corrects for off-policy rollouts."""
FIRST_TOKEN_WEIGHT = 10.0
"""The weight of a sample's first token in `sft_first_token`, where each other token has 1."""


@dataclass(frozen=True)
class LossInputs:
    """What a loss is computed from. Each tensor is [trained tokens] of a micro-batch, sample after sample."""

    logprobs: Tensor
    """Under the current weights. This is the only tensor that has a gradient."""
    old_logprobs: Tensor
    """Under the trainer's weights at the start of this step."""
    rollout_logprobs: Tensor
    """As the inference server reported them. Where it reported none, they equal `old_logprobs`."""
    advantages: Tensor
    sample_index: Tensor
    """The sample that each token belongs to, counted from 0."""
    clip_low: float
    clip_high: float
    """The ratio is clipped to the range from `1 - clip_low` to `1 + clip_high`."""
    ref_logprobs: Tensor | None = None
    """Under the reference model, if there is one. The trainer adds the KL penalty, so a loss need not."""
    importance_weights: Tensor | None = None
    """The configured off-policy correction, by which a loss should multiply each token. The trainer always
    gives it. The default is the token's ratio of old to rollout probability, capped at `IMPORTANCE_CAP`."""
    teacher_logprobs: Tensor | None = None
    """Under the teacher, if there is one. `advantages` already has the distillation term."""


@dataclass(frozen=True)
class LossOutputs:
    """The result of a loss function. Both tensors are [trained tokens]."""

    loss: Tensor
    """Each token's loss, before aggregation."""
    clipped: Tensor
    """Whether clipping acted on the token. The mean is logged as `train/clip_fraction`."""


LossFn = Callable[[LossInputs], LossOutputs]


def ppo(inputs: LossInputs) -> LossOutputs:
    """PPO's clipped surrogate loss, with a dual clip.

    Schulman et al. (2017), "Proximal Policy Optimization Algorithms", arXiv:1707.06347. The dual clip is
    from Ye et al. (2020), "Mastering Complex Control in MOBA Games", arXiv:1912.09729.
    """
    return LossOutputs(policy_loss(*_arguments(inputs)) * _weights(inputs), _surrogate_is_clipped(inputs))


def gspo(inputs: LossInputs) -> LossOutputs:
    """The loss of `ppo`, with one ratio for each whole sequence.

    Zheng et al. (2025), "Group Sequence Policy Optimization", arXiv:2507.18071.
    """
    loss = gspo_loss(*_arguments(inputs), inputs.sample_index) * _weights(inputs)
    return LossOutputs(loss, _surrogate_is_clipped(inputs, inputs.sample_index))


def cispo(inputs: LossInputs) -> LossOutputs:
    """REINFORCE, weighted by the clipped ratio, so that a clipped token still has a gradient.

    MiniMax (2025), "MiniMax-M1", arXiv:2506.13585.
    """
    above, below = _outside_clip_range(inputs)
    return LossOutputs(cispo_loss(*_arguments(inputs)) * _weights(inputs), above | below)


def sft(inputs: LossInputs) -> LossOutputs:
    """The cross-entropy of supervised fine-tuning."""
    return LossOutputs(-inputs.logprobs, torch.zeros_like(inputs.logprobs, dtype=torch.bool))


def sft_first_token(inputs: LossInputs) -> Tensor:
    """Cross-entropy with more weight on each sample's first token, for replies that open with a choice.

    Advantages and importance weights are 1 in SFT. With them, RL on the same config follows the reward.
    """
    is_first = inputs.sample_index.diff(prepend=inputs.sample_index[:1] - 1).bool()
    emphasis = torch.where(is_first, FIRST_TOKEN_WEIGHT, 1.0)
    return -inputs.logprobs * emphasis * inputs.advantages * _weights(inputs)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    rollout_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """Return the dual-clipped surrogate loss, times the truncated importance weight."""
    surrogate = _clipped_surrogate(ratios(logprobs, old_logprobs), advantages, clip_low, clip_high)
    return surrogate * _importance_weight(old_logprobs, rollout_logprobs)


def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    rollout_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    sample_index: Tensor,
) -> Tensor:
    """Return `policy_loss`, with each token's ratio replaced by the geometric mean over its sample."""
    ratio = ratios(logprobs, old_logprobs, sample_index)
    surrogate = _clipped_surrogate(ratio, advantages, clip_low, clip_high)
    return surrogate * _importance_weight(old_logprobs, rollout_logprobs)


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    rollout_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """Return the REINFORCE loss, times the detached clipped ratio and the truncated importance weight."""
    ratio = ratios(logprobs, old_logprobs).clamp(1 - clip_low, 1 + clip_high).detach()
    return -ratio * advantages * logprobs * _importance_weight(old_logprobs, rollout_logprobs)


def ratios(logprobs: Tensor, old_logprobs: Tensor, sample_index: Tensor | None = None) -> Tensor:
    """Return each token's probability ratio, or with `sample_index` the geometric mean over its sample."""
    log_ratio = logprobs - old_logprobs
    if sample_index is not None:
        lengths = sample_index.bincount()
        sums = log_ratio.new_zeros(len(lengths)).index_add(0, sample_index, log_ratio)
        log_ratio = (sums / lengths)[sample_index]
    return log_ratio.clamp(-20, 20).exp()


def kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: Estimator) -> Tensor:
    """Estimate KL(policy || reference) at each token.

    The estimators are named as in Schulman (2020), "Approximating KL Divergence". Over the policy's own
    samples, the expected gradient of `k1` and `k2` is that of KL(policy || reference), and the expected
    gradient of `k3` is that of KL(reference || policy).
    """
    log_ratio = logprobs - ref_logprobs
    if estimator == "k1":
        # The log-ratio's own gradient does not depend on the reference, and is 0 in expectation. The second
        # factor has the value 1, and gives the gradient of subtracting the log-ratio from the advantage.
        return log_ratio.detach() * (logprobs - logprobs.detach()).exp()
    if estimator == "k2":
        return log_ratio.square() / 2
    bounded = log_ratio.clamp(-20, 20)
    return (torch.expm1(-bounded) + bounded).clamp(-10, 10)


def _arguments(inputs: LossInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, float, float]:
    """Return the leading arguments of `policy_loss`, `gspo_loss` and `cispo_loss`, for a weight of 1."""
    logprobs = inputs.logprobs, inputs.old_logprobs, inputs.old_logprobs
    return *logprobs, inputs.advantages, inputs.clip_low, inputs.clip_high


def _weights(inputs: LossInputs) -> Tensor:
    if inputs.importance_weights is None:
        return _importance_weight(inputs.old_logprobs, inputs.rollout_logprobs)
    return inputs.importance_weights


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
    return torch.where(advantages < 0, torch.minimum(loss, -DUAL_CLIP * advantages), loss)


def _importance_weight(old_logprobs: Tensor, rollout_logprobs: Tensor) -> Tensor:
    """Truncated importance sampling, which corrects for stale rollouts and the train/inference mismatch."""
    return (old_logprobs - rollout_logprobs).exp().clamp(max=IMPORTANCE_CAP).detach()


def _outside_clip_range(inputs: LossInputs, sample_index: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return which tokens have a ratio above the clip range, and which have one below it."""
    ratio = ratios(inputs.logprobs.detach(), inputs.old_logprobs, sample_index)
    return ratio > 1 + inputs.clip_high, ratio < 1 - inputs.clip_low


def _surrogate_is_clipped(inputs: LossInputs, sample_index: Tensor | None = None) -> Tensor:
    """A ratio is clipped if it has moved the way that the advantage favours, or past the dual clip."""
    above, below = _outside_clip_range(inputs, sample_index)
    dual = ratios(inputs.logprobs.detach(), inputs.old_logprobs, sample_index) > DUAL_CLIP
    return above & (inputs.advantages > 0) | (below | dual) & (inputs.advantages < 0)
