"""`ScoredDataGroup`: the episodes of one task, in the form in which they are sent and stored."""

import itertools
import math
import numbers
import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat, SerializerFunctionWrapHandler, model_serializer

from envlib.types.episode import NO_LOSS, Episode, RecordedTrace, Trace
from envlib.types.group_checks import arrays_of, check_shape, check_supported
from envlib.types.routed_experts import RoutedExpertsShape, SerializedRoutedExperts, serialize_routed_experts

ATROPOS_KEYS = (
    *("tokens", "masks", "scores", "advantages", "ref_logprobs", "inference_logprobs", "messages", "images"),
    *("generation_params", "overrides", "group_overrides", "distill_token_ids", "distill_logprobs"),
)
DICT_FIELDS = ("group_overrides", "generation_params")
"""The optional fields that hold one dict for the whole group."""
_OPTIONAL_LISTS = (
    *("inference_logprobs", "messages", "episodes", "versions", "routes", "truncated", "advantages"),
    *("ref_logprobs", "overrides", "images", "distill_token_ids", "distill_logprobs"),
)
_OMITTED_IF_UNSET = (
    *("routes", "truncated", "turns", "parts", "player"),
    *("distill_token_ids", "distill_logprobs", "env_id"),
)


class ScoredDataGroup(BaseModel):
    """The scored episodes of one task. The trainer computes advantages within a group.

    The list fields have one entry for each training sequence, unpadded and unshifted. An episode consists of
    one or more sequences. Distaff builds the groups of an environment that has a `rollout` hook. A
    `collect_trajectories` hook builds its own, and may fill it like a dict, as Atropos environments do.

        group = ScoredDataGroup(tokens=[[5, 6], [5, 7]], masks=[[-100, 6], [-100, 7]])
        group["scores"] = [1.0, 0.0]

    In a group that is created without tokens, the optional fields start empty instead of as `None`, so that
    a hook can append to them. One that stays empty counts as `None` in `get`, `in` and `==`, and is written
    as `None`.

        group = ScoredDataGroup()
        group["tokens"].append([5, 6])
        group["messages"].append([{"role": "assistant", "content": "Yes."}])
    """

    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2, 3, 4, 5] = 1
    """A group is written as format 2 only if it has `routes`, and as format 3 only if a sequence is trained
    at another temperature than `temperature`. A group with `turns` has format 4, and one with `parts` or a
    `player` has format 5."""
    tokens: list[list[int]] = []
    masks: list[list[int]] = []
    """Per token: its id where it is trained, and -100 elsewhere."""
    scores: list[float] = []
    """Per sequence: the reward of its episode."""
    inference_logprobs: list[list[float]] | None = None
    """Per token: the inference server's log-probability, and 1.0 where the token is not trained."""
    messages: list[Any] | None = None
    """Per sequence: the chat, for people to read."""

    episodes: list[int] | None = None
    """Per sequence: the index of its episode. If this is `None`, each sequence is its own episode."""
    versions: list[list[int]] | None = None
    """Per token: the weight version that sampled it, and -1 where it is not trained."""
    routes: list[SerializedRoutedExperts | None] | None = None
    """Per sequence: the routed experts during sampling. `deserialize_routed_experts` decodes them."""
    truncated: list[bool] | None = None
    """Per sequence: whether the token limit truncated one of its completions."""
    turns: list[list[tuple[int, float]]] | None = None
    """Per sequence: the number of trained tokens and the reward of each turn, if turns have rewards of their
    own. An episode's score includes them."""
    parts: list[dict[str, FiniteFloat]] | None = None
    """Per sequence: what each named part adds to its episode's score, for people to read."""
    player: str | None = None
    """The name that `Policy.agent` gave the player whose episodes these are, for people to read."""
    temperature: float = 1.0
    """The temperature of the sequences for which no other field states one. See `temperature_of`."""
    metrics: dict[str, float] = {}
    errors: list[str] = []
    """One `Cause: detail` for each episode that failed. A failed episode has no sequences."""
    env: str = ""
    key: str = ""
    """Identifies the group within its environment. Posting the same key again stores nothing new."""

    # The remaining fields come from Atropos. `check` rejects those that the trainer's loss cannot honour.
    advantages: list[list[float]] | None = None
    ref_logprobs: list[list[float]] | None = None
    overrides: list[dict[str, Any] | None] | None = None
    """Per sequence: Atropos's overrides. The trainer honours `set_advantage_to_zero` and `temperature`."""
    group_overrides: dict[str, Any] | None = None
    generation_params: dict[str, Any] | None = None
    images: Any = None
    distill_token_ids: list[list[list[int]]] | None = None
    distill_logprobs: list[list[list[float]]] | None = None
    env_id: int | None = None

    def model_post_init(self, context: Any) -> None:
        # A group that was read back states its format, and may have its tokens elsewhere, as arrays.
        if not self.tokens and "format" not in self.model_fields_set:
            for name in {*_OPTIONAL_LISTS, *DICT_FIELDS} - self.model_fields_set:
                self.__dict__[name] = {} if name in DICT_FIELDS else []

    @model_serializer(mode="wrap")
    def _oldest_format(self, write: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # Optional fields are left out while they are unset, so that older releases can read the group. The
        # method has no return type, because pydantic then keeps the schema of the fields.
        fields = write(self)
        fields |= {name: None for name in fields if self._is_unfilled(name)}
        for name in _OMITTED_IF_UNSET:
            if name not in self:
                fields.pop(name, None)
        if "routes" in self and "format" in fields:
            fields["format"] = 2
        if "format" in fields and any(value not in (None, self.temperature) for value in self._stated()):
            fields["format"] = 3  # an older release would train every sequence at `temperature`
        if "format" in fields and self.turns:
            fields["format"] = 4
        if "format" in fields and ("parts" in self or "player" in self):
            fields["format"] = 5
        return fields

    def _is_unfilled(self, name: str) -> bool:
        """Whether a field is still the empty list or dict that `model_post_init` gave it."""
        is_optional = name in _OPTIONAL_LISTS or name in DICT_FIELDS
        return is_optional and name not in self.model_fields_set and not self.__dict__[name]

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        yield from ((name, self.get(name)) for name, _ in super().__iter__())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoredDataGroup) and type(other) is type(self) and dict(other) == dict(self)

    def __getitem__(self, name: str) -> Any:
        if name not in type(self).model_fields:
            raise KeyError(name)
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        value = self.__dict__.get(name)
        return default if value is None or self._is_unfilled(name) else value

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode], temperature: float) -> Self:
        """Build a group from episodes whose traces were sampled at `temperature`."""
        group = cls.without_tokens([(episode, episode.traces) for episode in episodes], temperature)
        traces = [trace for episode in episodes if episode.reward is not None for trace in episode.traces]
        text_only = any(all(map(math.isnan, _sampled_logprobs(trace))) for trace in traces)
        per_token = {
            "tokens": [trace.tokens for trace in traces],
            "masks": [trace.mask for trace in traces],
            "inference_logprobs": None if text_only else [trace.logprobs for trace in traces],
            "versions": [trace.versions for trace in traces],
        }
        return cls(**dict(group) | per_token)

    @classmethod
    def without_tokens(
        cls, results: Sequence[tuple[Episode, Sequence[Trace | RecordedTrace]]], temperature: float
    ) -> Self:
        """Build a group from pairs of an episode and its traces, leaving out the per-token fields."""
        scored = [(episode, traces) for episode, traces in results if episode.reward is not None]
        sequences = [trace for _, traces in scored for trace in traces]
        indices = [index for index, (_, traces) in enumerate(scored) for _ in traces]
        tokens, experts = [trace.tokens for trace in sequences], [trace.routes for trace in sequences]
        routed = any(entry is not None for entry in experts)
        return cls(
            format=2 if routed else 1,
            scores=[scored[index][0].total_reward() for index in indices],
            messages=[trace.messages for trace in sequences],
            episodes=indices,
            routes=serialize_routed_experts(tokens, experts) if routed else None,
            truncated=[trace.truncated for trace in sequences],
            temperature=temperature,
            metrics=mean_metrics(episode.metrics for episode, _ in scored),
            errors=[episode.error for episode, _ in results if episode.error is not None],
        )

    def episode_indices(self) -> list[int]:
        """Return the index of each sequence's episode."""
        return self.episodes or list(range(len(self.scores)))

    def rewards(self) -> dict[int, float]:
        """Return the reward of each episode by its index, however many sequences the episode has."""
        return dict(zip(self.episode_indices(), self.scores, strict=True))

    def truncated_episodes(self) -> set[int]:
        """Return the indices of the episodes that have a truncated completion."""
        return set(itertools.compress(self.episode_indices(), self.truncated or []))

    def turns_by_episode(self) -> list[list[tuple[int, float]]]:
        """Return the `turns` of each episode, over all its sequences, in the order of `rewards`."""
        turns: dict[int, list[tuple[int, float]]] = {episode: [] for episode in self.episode_indices()}
        for episode, of_sequence in zip(self.episode_indices(), self.turns or [], strict=False):
            turns[episode] += of_sequence
        return list(turns.values())

    def has_signal(self) -> bool:
        """Whether the rewards differ, in all or at some turn. If they do not, every advantage is zero."""
        if not all_equal(self.scores):
            return True
        by_turn = itertools.zip_longest(*self.turns_by_episode(), fillvalue=(0, 0.0))
        return not all(all_equal([reward for _, reward in turn]) for turn in by_turn)

    def oldest_version(self) -> int | None:
        return min((version for row in self.versions or [] for version in row if version >= 0), default=None)

    def check(self, vocab_size: int | None = None, route_shape: RoutedExpertsShape | None = None) -> None:
        """Raise a `ValueError` that names the field, unless the group can be trained on as it is."""
        check_shape(self, arrays_of(self), vocab_size, route_shape)
        check_supported(self)

    def override_of(self, index: int) -> dict[str, Any]:
        """Return the overrides of a sequence, which are empty if it has none."""
        return (self.overrides[index] if self.overrides else None) or {}

    def temperature_of(self, index: int) -> float:
        """Return the temperature at which a sequence is trained."""
        stated = self.stated_temperature_of(index)
        return self.temperature if stated is None else stated

    def stated_temperature_of(self, index: int) -> Any:
        """Return a sequence's temperature from the fields in which Atropos's trainer looks, or `None`."""
        places = self.override_of(index), self.generation_params or {}, self.group_overrides or {}
        return next((place["temperature"] for place in places if place.get("temperature") is not None), None)

    def _stated(self) -> list[Any]:
        return [self.stated_temperature_of(index) for index in range(len(self.overrides or [None]))]

    def stated_temperature(self) -> Any:
        """Return the `stated_temperature_of` that all the sequences must have in common."""
        stated = self._stated()
        if any(entry != stated[0] for entry in stated):
            raise ValueError("overrides must give every sequence of a group the same temperature")
        if stated[0] is not None and not is_number(stated[0]):
            raise ValueError("the temperature in overrides or generation_params must be a number")
        return stated[0]


def _sampled_logprobs(trace: Trace) -> Iterator[float]:
    return (value for value, target in zip(trace.logprobs, trace.mask, strict=True) if target != NO_LOSS)


def all_equal(rewards: Sequence[float]) -> bool:
    """Whether the rewards are equal apart from rounding, as 0.1 + 0.2 and 0.3 are."""
    return not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)


def is_number(value: object) -> bool:
    """Whether a value is a real number that a float can hold, which excludes NaN and infinity."""
    return isinstance(value, numbers.Real) and abs(value) <= sys.float_info.max  # type: ignore[operator]


def mean_metrics(entries: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the entries that have it."""
    by_name = defaultdict(list)
    for metrics in entries:
        for name, value in metrics.items():
            by_name[name].append(float(value))
    return {name: fmean(values) for name, values in by_name.items()}
