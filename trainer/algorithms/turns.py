"""Credit assignment for episodes whose turns have rewards of their own."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from trainer.algorithms.advantages import AdvantageFn, AdvantageInputs


def turn_advantages(
    function: AdvantageFn, group: AdvantageInputs, turns: list[list[tuple[int, float]]], discount: float
) -> list[Tensor]:
    """Return an advantage for each trained token of each episode.

    The return of turn t is the episode's final reward, plus the discounted turn rewards from t on. `function`
    compares the episodes' returns at each t. An episode that has ended by then has its final reward.

    Args:
        function: Any advantage function.
        group: The episodes. Their rewards include the turn rewards.
        turns: For each episode, the number of trained tokens and the reward of each of its turns.
        discount: The factor by which a turn reward counts less for each earlier turn.
    """
    final = group.rewards - torch.tensor(
        [math.fsum(reward for _, reward in episode) for episode in turns], dtype=torch.float64
    )
    advantages = [torch.zeros(length, dtype=torch.float64) for length in group.lengths.tolist()]
    ends, future = group.lengths.tolist(), torch.zeros_like(final)
    for turn in reversed(range(max(map(len, turns)))):
        current = [episode[turn] if turn < len(episode) else (0, 0.0) for episode in turns]
        future = torch.tensor([reward for _, reward in current], dtype=torch.float64) + discount * future
        for index, value in enumerate(function(replace(group, rewards=final + future))):
            span = slice(ends[index] - current[index][0], ends[index])
            advantages[index][span], ends[index] = value[span] if value.ndim else value, span.start
    return advantages
