"""From scored groups to training rows, each with its advantage and its weight in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from envlib.config import Aggregation, Algorithm
from envlib.episode import NO_LOSS, NO_VERSION
from envlib.group import ScoredDataGroup
from trainer.maths import advantages, token_weights


@dataclass(frozen=True, eq=False)
class Row:
    """The arrays have one entry for each trained token."""

    inputs: list[int]
    """The tokens that the model must read: all before the last trained one."""
    places: NDArray[np.int64]
    """The input whose output predicts the token."""
    targets: NDArray[np.int64]
    sampler_logprobs: NDArray[np.float32]
    """NaN where the environment sent none."""
    versions: NDArray[np.int64]
    temperature: float
    advantage: float
    weight: float


def training_rows(
    groups: Sequence[ScoredDataGroup], algorithm: Algorithm, aggregation: Aggregation
) -> list[Row]:
    """Advantages are taken over episodes, and each row gets its episode's."""
    found = []
    numbers: dict[tuple[int, int], int] = {}
    for index, group in enumerate(groups):
        rewards = group.rewards()
        advantage = dict(zip(rewards, advantages(list(rewards.values()), algorithm).tolist(), strict=True))
        for row, episode in enumerate(group.row_episodes()):
            trained = np.flatnonzero(np.array(group.masks[row]) != NO_LOSS)
            number = numbers.setdefault((index, episode), len(numbers))
            found.append((group, row, trained, advantage[episode], number))
    lengths = torch.tensor([len(trained) for _, _, trained, _, _ in found])
    weights = token_weights(lengths, torch.tensor([number for *_, number in found]), aggregation).tolist()
    return [
        _row(group, row, trained, advantage, weight)
        for (group, row, trained, advantage, _), weight in zip(found, weights, strict=True)
    ]


def _row(
    group: ScoredDataGroup, row: int, trained: NDArray[np.int64], advantage: float, weight: float
) -> Row:
    tokens = group.tokens[row]
    logprobs = group.inference_logprobs[row] if group.inference_logprobs else [np.nan] * len(tokens)
    versions = group.versions[row] if group.versions else [NO_VERSION] * len(tokens)
    return Row(
        inputs=tokens[: trained[-1]],
        places=trained - 1,
        targets=np.array(tokens)[trained],
        sampler_logprobs=np.array(logprobs, dtype=np.float32)[trained],
        versions=np.array(versions)[trained],
        temperature=group.temperature,
        advantage=advantage,
        weight=weight,
    )
