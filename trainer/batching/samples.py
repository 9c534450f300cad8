"""From scored groups to training samples, each with its advantage and its weight in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from envlib.config import Aggregation, Algorithm
from envlib.types.episode import NO_LOSS, NO_VERSION
from envlib.types.group import ScoredDataGroup
from envlib.types.prefixes import shared_length
from envlib.types.routed_experts import RoutedExperts, deserialize_routed_experts
from envlib.types.serialization import AnyGroup, SerializedGroup, as_serialized
from trainer.algorithms.advantages import AdvantageFn, AdvantageInputs
from trainer.algorithms.aggregation import token_weights
from trainer.algorithms.registry import shipped
from trainer.algorithms.turns import turn_advantages
from trainer.teacher import TEACHER_LOGPROBS

Advantage = float | NDArray[np.floating[Any]]


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """One token sequence to train on. An episode gives several if its calls do not extend one another.

    `loss_positions`, `targets`, `rollout_logprobs` and `versions` have one entry for each trained token.
    """

    input_ids: NDArray[np.int32]
    """The tokens that the model must read: all before the last trained one."""
    loss_positions: NDArray[np.int64]
    """The index of the input whose output predicts the token."""
    targets: NDArray[np.int64]
    rollout_logprobs: NDArray[np.float32]
    """NaN where the environment sent none."""
    versions: NDArray[np.signedinteger[Any]]
    """The weight version that sampled the token."""
    temperature: float
    advantage: Advantage
    """One number for the whole sample, or one for each trained token."""
    weight: float
    """The weight of each trained token in the loss, as `token_weights` computes it."""
    prefix_keys: NDArray[np.signedinteger[Any]]
    """What samples are sorted by: each input token, combined with a hash of its replayed experts."""
    routed_experts: RoutedExperts | None = None
    """The experts to replay, from the first input on."""
    teacher_logprobs: float | NDArray[np.float32] = 0.0
    """A served teacher's values for the trained tokens, if there is such a teacher."""


def training_samples(
    groups: Sequence[AnyGroup],
    algorithm: Algorithm,
    aggregation: Aggregation,
    routing_replay: bool = False,
    constant: float = 1,
    advantage: AdvantageFn | None = None,
    turn_discount: float = 1.0,
) -> list[TrainingSample]:
    """Build the samples of one optimizer update.

    Advantages are computed over each group's episodes, and every sample gets its episode's advantage.
    `advantage` replaces the algorithm's own function.
    """
    samples, episode_indices = [], []
    episode_index: dict[tuple[int, int], int] = {}
    for group_index, serialized in enumerate(map(as_serialized, groups)):
        group = serialized.metadata
        advantages = _advantages(serialized, advantage or shipped(algorithm).advantage, turn_discount)
        experts = deserialize_routed_experts(group.routes) if routing_replay and group.routes else None
        for index, episode in enumerate(group.episode_indices()):
            sample = _sample(serialized, index, advantages[index])
            samples.append(_with_routed_experts(sample, experts[index] if experts else None))
            episode_indices.append(episode_index.setdefault((group_index, episode), len(episode_index)))
    lengths = torch.tensor([len(sample.loss_positions) for sample in samples])
    weights = token_weights(lengths, torch.tensor(episode_indices), aggregation, constant).tolist()
    return [replace(sample, weight=weight) for sample, weight in zip(samples, weights, strict=True)]


def sample_for_logprobs(tokens: list[int], start: int, temperature: float) -> TrainingSample:
    """Build a sample that only serves to compute the log-probabilities of `tokens[start:]`."""
    mask = [NO_LOSS] * start + tokens[start:]
    group = ScoredDataGroup(tokens=[tokens], masks=[mask], temperature=temperature)
    return _sample(SerializedGroup.of(group), 0, advantage=0.0)


def shared_inputs(first: TrainingSample, second: TrainingSample) -> int:
    """Return the length of the longest prefix in which two samples have the same tokens and experts."""
    shared = shared_length(first.input_ids, second.input_ids)
    left, right = (
        np.zeros(0) if sample.routed_experts is None else sample.routed_experts[:shared]
        for sample in (first, second)
    )
    same_experts = shared_length(left, right) if len(left) and len(right) else 0
    return shared if same_experts == len(left) == len(right) else same_experts


def _advantages(serialized: SerializedGroup, function: AdvantageFn, turn_discount: float) -> list[Advantage]:
    """Return the advantage of each sample. An episode's array of advantages is dealt out in sample order."""
    group = serialized.metadata
    rewards, truncated = group.rewards(), group.truncated_episodes()
    lengths, spans = dict.fromkeys(rewards, 0), []
    for episode, mask in zip(group.episode_indices(), serialized.arrays["masks"], strict=True):
        start = lengths[episode]
        lengths[episode] += int(np.count_nonzero(mask != NO_LOSS))
        spans.append((episode, slice(start, lengths[episode])))
    inputs = AdvantageInputs(
        torch.tensor(list(rewards.values()), dtype=torch.float64),
        torch.tensor(list(lengths.values())),
        torch.tensor([episode in truncated for episode in rewards]),
    )
    results = (
        function(inputs)
        if not group.turns
        else turn_advantages(function, inputs, group.turns_by_episode(), turn_discount)
    )
    values = dict(zip(rewards, results, strict=True))
    return [values[n][span].numpy() if values[n].ndim else float(values[n]) for n, span in spans]


def _sample(serialized: SerializedGroup, index: int, advantage: Advantage) -> TrainingSample:
    group, arrays = serialized.metadata, serialized.arrays
    tokens, trained = arrays["tokens"][index], np.flatnonzero(arrays["masks"][index] != NO_LOSS)

    def at_trained(name: str, default: float) -> NDArray[Any]:
        return arrays[name][index][trained] if arrays.get(name) else np.full(len(trained), default)

    input_ids = tokens[: trained[-1]].astype(np.int32, copy=False)
    return TrainingSample(
        input_ids=input_ids,
        loss_positions=trained - 1,
        targets=tokens[trained].astype(np.int64),
        rollout_logprobs=at_trained("inference_logprobs", np.nan).astype(np.float32),
        versions=at_trained("versions", NO_VERSION),
        temperature=group.temperature_of(index),
        advantage=0.0 if group.override_of(index).get("set_advantage_to_zero") else advantage,
        weight=0.0,
        prefix_keys=input_ids,
        teacher_logprobs=arrays[TEACHER_LOGPROBS][index][trained] if TEACHER_LOGPROBS in arrays else 0.0,
    )


def _with_routed_experts(sample: TrainingSample, experts: RoutedExperts | None) -> TrainingSample:
    if experts is None:
        return sample
    experts = np.sort(experts[: len(sample.input_ids)])  # the order of a token's experts does not matter
    # The hash only serves to sort the samples. `shared_inputs` compares the experts themselves.
    multipliers = np.random.default_rng(0).integers(1 << 31, size=experts.shape[1:], dtype=np.int64)
    keys = sample.input_ids.astype(np.int64)
    keys[: len(experts)] += np.einsum("tlk,lk->t", experts, multipliers) << 32
    return replace(sample, routed_experts=experts, prefix_keys=keys)
