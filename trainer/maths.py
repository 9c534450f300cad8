"""Advantage, policy loss, KL and aggregation: four pure functions."""

import torch
from torch import Tensor

from envlib.config import Aggregation, Algorithm, Estimator
from envlib.group import all_equal

DUAL_CLIP = 3.0
IMPORTANCE_CAP = 2.0


def advantages(rewards: list[float], algorithm: Algorithm) -> Tensor:
    """[episodes] in float64, from the rewards of one group."""
    values = torch.tensor(rewards, dtype=torch.float64)
    if all_equal(rewards):
        return torch.zeros_like(values)
    centred = values - values.mean()
    if algorithm == "rloo":
        return centred * len(rewards) / (len(rewards) - 1)  # each reward less the mean of the others
    return centred / (values.std() + 1e-6)


def policy_loss(
    new: Tensor, old: Tensor, sampler: Tensor, advantage: Tensor, low: float, high: float
) -> Tensor:
    """PPO's clipped loss for each token, with a dual clip and a truncated importance weight.

    All are [tokens]. `new`, `old` and `sampler` are log-probabilities under the current weights, the
    trainer's before this step, and the sampler's. Only `new` gets a gradient.
    """
    ratio = (new - old).clamp(-20, 20).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    loss = torch.where(advantage < 0, torch.minimum(loss, -DUAL_CLIP * advantage), loss)
    return loss * (old - sampler).exp().clamp(max=IMPORTANCE_CAP).detach()


def kl(new: Tensor, reference: Tensor, estimator: Estimator) -> Tensor:
    """[tokens] estimates of the KL from the policy to the reference, by Schulman's names."""
    difference = new - reference
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    bounded = difference.clamp(-20, 20)
    return (torch.expm1(-bounded) + bounded).clamp(-10, 10)


def token_weights(lengths: Tensor, episodes: Tensor, aggregation: Aggregation) -> Tensor:
    """[rows]: the weight of each trained token of a row. Over all the tokens they sum to 1.

    `lengths` counts each row's trained tokens, and `episodes` numbers its episode from 0. The rows are
    those of a whole update, so that the way it is split into passes cannot change the gradient.
    """
    lengths = lengths.double()
    if aggregation == "token":
        return torch.ones_like(lengths) / lengths.sum()
    per_episode = torch.bincount(episodes, weights=lengths)
    return 1 / (per_episode[episodes] * len(per_episode))
