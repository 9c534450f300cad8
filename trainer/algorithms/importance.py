"""Importance sampling, which corrects for stale rollouts and for the train/inference mismatch."""

from typing import NamedTuple

import torch
from torch import Tensor

from envlib.config import ImportanceSampling


class ImportanceWeights(NamedTuple):
    """Both tensors are [trained tokens], and have no gradient."""

    weights: Tensor
    outside: Tensor
    """Whether the token's ratio was outside the bounds, and so was truncated or masked."""


def importance_weights(
    log_ratios: Tensor, sample_index: Tensor, mode: ImportanceSampling, low: float, high: float
) -> ImportanceWeights:
    """Return the weight of each token's loss. `log_ratios` is the trainer's old minus the rollout's value.

    A sequence's ratio is the product of its tokens' ratios. A ratio outside the bounds is either moved to the
    nearer bound (truncated) or replaced by 0 (masked).
    """
    log_ratios = log_ratios.detach()
    if mode == "none":
        return ImportanceWeights(torch.ones_like(log_ratios), torch.zeros_like(log_ratios, dtype=torch.bool))
    if mode.startswith("sequence"):
        # There are at most as many samples as tokens, and that bound needs no wait for the device.
        log_ratios = torch.zeros_like(log_ratios).index_add(0, sample_index, log_ratios)[sample_index]
    ratios = log_ratios.exp()
    outside = (ratios < low) | (ratios > high)
    weights = ratios.masked_fill(outside, 0) if mode.endswith("mask") else ratios.clamp(low, high)
    return ImportanceWeights(weights, outside)
