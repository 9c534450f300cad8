"""Checks that a group can be trained on. Each failure is a `ValueError` that names the field."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from envlib.types.episode import NO_LOSS
from envlib.types.routed_experts import RoutedExpertsShape, check_routed_experts

PER_TOKEN = {
    "tokens": np.int64,
    "masks": np.int64,
    "versions": np.int64,
    "inference_logprobs": np.float64,
    "ref_logprobs": np.float64,
}
"""The fields of a group that have an entry for each token, and their dtypes."""
UNSUPPORTED = ("advantages", "images", "distill_token_ids", "distill_logprobs")
"""The fields of Atropos that Distaff's own trainer cannot train on."""
Arrays = Mapping[str, list[NDArray[Any]]]
"""For each field of `PER_TOKEN` that a group has, one array for each sequence."""


class _Group(Protocol):
    """What the checks read from a `ScoredDataGroup`, whose module imports this one."""

    def __getitem__(self, name: str) -> Any: ...
    def get(self, name: str) -> Any: ...
    def stated_temperature_of(self, index: int) -> Any: ...
    def episode_indices(self) -> list[int]: ...
    def rewards(self) -> dict[int, float]: ...


def arrays_of(group: _Group) -> Arrays:
    """Convert the per-token fields of a group from lists to arrays."""
    arrays = {}
    for name, dtype in PER_TOKEN.items():
        if (sequences := group.get(name)) is not None:
            try:
                arrays[name] = [np.fromiter(values, dtype, len(values)) for values in sequences]
            except OverflowError:
                raise ValueError(f"{name} has a number that is too large") from None
    return arrays


def check_shape(
    group: _Group, arrays: Arrays, vocab_size: int | None, route_shape: RoutedExpertsShape | None
) -> None:
    """Check what any trainer needs of a group. The per-token fields are read from `arrays`."""
    tokens, scores, temperature = arrays["tokens"], group["scores"], group["temperature"]
    # `messages` may have any length: Atropos leaves out the sequences that have none.
    per_sequence = "scores", "episodes", "routes", "truncated", "overrides", "turns", "parts"
    fields = {name: group[name] for name in per_sequence} | dict(arrays)
    for name, values in fields.items():
        if len(values or []) != len(tokens) and (values or name in ("masks", "scores")):
            raise ValueError(f"{name} has {len(values)} sequences, but tokens has {len(tokens)}")
    if not 1e-6 <= temperature < math.inf:
        raise ValueError(f"temperature must be above 0, but is {temperature}")
    if not all(abs(value) < 1e30 for value in [*scores, *group["metrics"].values()]):
        raise ValueError("scores and metrics must be finite numbers")
    rewards = group.rewards()
    if scores != [rewards[episode] for episode in group.episode_indices()]:
        raise ValueError("scores differ between the sequences of one episode")
    for index in range(len(tokens)):
        stated = group.stated_temperature_of(index)
        if stated is not None and not (isinstance(stated, int | float) and 1e-6 <= stated < 1e30):
            raise ValueError(
                "the temperature in overrides, generation_params or group_overrides must be a number "
                f"above 0, but is {stated!r:.40}"
            )
        sequence = {name: values[index] for name, values in arrays.items() if values}
        _check_sequence(sequence, index, vocab_size or 2**31)
        if group["turns"]:
            _check_turns(group["turns"][index], sequence["masks"], index)
    check_routed_experts(group["routes"] or [], tokens, route_shape)


def check_supported(group: _Group) -> None:
    """Reject a group that has any of the `UNSUPPORTED` fields."""
    for name in UNSUPPORTED:
        if group[name]:
            raise ValueError(f"{name} cannot be trained on. Leave it out")


def _check_turns(turns: list[tuple[int, float]], mask: NDArray[Any], index: int) -> None:
    trained = np.count_nonzero(mask != NO_LOSS)
    if sum(count for count, _ in turns) != trained or not all(n > 0 and abs(r) < 1e30 for n, r in turns):
        raise ValueError(f"turns[{index}] must divide the {trained} trained tokens, and have finite rewards")


def _check_sequence(sequence: dict[str, NDArray[Any]], index: int, vocab_size: int) -> None:
    tokens, mask = sequence["tokens"], sequence["masks"]
    for name, values in sequence.items():
        if len(values) != len(tokens) and name != "ref_logprobs":  # stored, but never read
            raise ValueError(f"{name}[{index}] has {len(values)} entries for {len(tokens)} tokens")
    trained = mask != NO_LOSS
    if not trained.any() or trained[0]:
        raise ValueError(f"masks[{index}] must train at least one token, and not the first")
    if (trained & (mask != tokens)).any():
        raise ValueError(f"masks[{index}] must hold -100 or the token's own id")
    if tokens.min() < 0 or int(tokens.max()) >= vocab_size:
        raise ValueError(f"tokens[{index}] has an id outside the vocabulary of {vocab_size}")
    logprobs = sequence.get("inference_logprobs")
    if logprobs is not None and not (np.isfinite(logprobs).all() and logprobs[trained].max() <= 1e-3):
        raise ValueError(f"inference_logprobs[{index}] must be finite, and at most 0 at trained tokens")
