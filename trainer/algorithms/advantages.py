"""Advantage estimators. Each compares the rewards of the episodes that were sampled for one task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class AdvantageInputs:
    """One group of episodes, as an advantage function sees it."""

    rewards: Tensor
    """[episodes] in float64. An episode appears once, however many training samples it has."""
    lengths: Tensor = field(default_factory=lambda: torch.zeros(0))
    """[episodes]: the number of trained tokens, over all of the episode's samples."""
    truncated: Tensor = field(default_factory=lambda: torch.zeros(0))
    """[episodes]: whether the token limit truncated one of the episode's completions."""


AdvantageFn = Callable[[AdvantageInputs], Tensor | Sequence[Tensor]]
"""Takes a group, and returns for each episode one advantage, or one for each of its trained tokens."""


def grpo_advantage(group: AdvantageInputs) -> Tensor:
    """The reward minus the group's mean, divided by the group's standard deviation.

    Shao et al. (2024), "DeepSeekMath", arXiv:2402.03300.
    """
    return (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-6)


def unit_advantage(group: AdvantageInputs) -> Tensor:
    """1 for every episode, as in supervised fine-tuning."""
    return torch.ones_like(group.rewards)


def dr_grpo_advantage(group: AdvantageInputs) -> Tensor:
    """The reward minus the group's mean.

    Liu et al. (2025), "Understanding R1-Zero-Like Training", arXiv:2503.20783.
    """
    return group.rewards - group.rewards.mean()


def rloo_advantage(group: AdvantageInputs) -> Tensor:
    """The reward minus the mean reward of the other episodes (REINFORCE leave-one-out).

    Ahmadian et al. (2024), "Back to Basics", arXiv:2402.14740.
    """
    return (group.rewards - group.rewards.mean()) * len(group.rewards) / (len(group.rewards) - 1)
