"""From scored groups to training rows, each with its advantage and its weight in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from envlib.config import Aggregation, Algorithm
from envlib.episode import NO_LOSS, NO_VERSION
from envlib.group import ScoredDataGroup
from envlib.routes import Routes, unpack_routes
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
    keys: list[int]
    """For each input, a number that is equal only where both token and replayed experts are."""
    routes: Routes | None = None
    """The experts to replay, from the first input on."""


def training_rows(
    groups: Sequence[ScoredDataGroup],
    algorithm: Algorithm,
    aggregation: Aggregation,
    replay: bool = False,
    constant: float = 1,
) -> list[Row]:
    """Advantages are taken over episodes, and each row gets its episode's."""
    found = []
    numbers: dict[tuple[int, int], int] = {}
    route_numbers: dict[bytes, int] = {}
    for index, group in enumerate(groups):
        rewards = group.rewards()
        advantage = dict(zip(rewards, advantages(list(rewards.values()), algorithm).tolist(), strict=True))
        routes = unpack_routes(group.routes) if replay and group.routes else [None] * len(group.tokens)
        for place, episode in enumerate(group.row_episodes()):
            row = _with_routes(_row(group, place, advantage[episode]), routes[place], route_numbers)
            found.append((row, numbers.setdefault((index, episode), len(numbers))))
    lengths = torch.tensor([len(row.places) for row, _ in found])
    episodes = torch.tensor([number for _, number in found])
    weights = token_weights(lengths, episodes, aggregation, constant).tolist()
    return [replace(row, weight=weight) for (row, _), weight in zip(found, weights, strict=True)]


def row_to_score(tokens: list[int], start: int, temperature: float) -> Row:
    """A row for the log-probabilities of `tokens[start:]`, with nothing to learn."""
    mask = [NO_LOSS] * start + tokens[start:]
    return _row(ScoredDataGroup(tokens=[tokens], masks=[mask], temperature=temperature), 0, advantage=0.0)


def _row(group: ScoredDataGroup, row: int, advantage: float) -> Row:
    tokens, trained = group.tokens[row], np.flatnonzero(np.array(group.masks[row]) != NO_LOSS)
    logprobs = group.inference_logprobs[row] if group.inference_logprobs else [np.nan] * len(tokens)
    versions = group.versions[row] if group.versions else [NO_VERSION] * len(tokens)
    inputs, overrides = tokens[: trained[-1]], group.overrides[row] if group.overrides else None
    return Row(
        inputs=inputs,
        places=trained - 1,
        targets=np.array(tokens)[trained],
        sampler_logprobs=np.array(logprobs, dtype=np.float32)[trained],
        versions=np.array(versions)[trained],
        temperature=group.temperature,
        advantage=0.0 if overrides and overrides.get("set_advantage_to_zero") else advantage,
        weight=0.0,
        keys=inputs,
    )


def _with_routes(row: Row, routes: Routes | None, numbers: dict[bytes, int]) -> Row:
    if routes is None:
        return row
    routes = np.sort(routes[: len(row.inputs)])  # the order of a token's experts makes no difference
    keys = list(row.inputs)
    for place, experts in enumerate(routes):
        keys[place] += numbers.setdefault(experts.tobytes(), len(numbers) + 1) << 32
    return replace(row, routes=routes, keys=keys)
