"""The binary format in which groups and batches are sent and stored. It uses safetensors, never pickle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import orjson
import pydantic_core
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from envlib.runtime.unicode_text import well_formed
from envlib.types import ragged
from envlib.types.episode import NO_LOGPROB, NO_LOSS, NO_VERSION, Episode, RecordedTrace
from envlib.types.group import ScoredDataGroup
from envlib.types.group_checks import PER_TOKEN, Arrays, arrays_of, check_shape, check_supported
from envlib.types.protocol import Batch, Outcome

MEDIA_TYPE = "application/x-safetensors"
_FILLERS = {"masks": NO_LOSS, "versions": NO_VERSION, "inference_logprobs": NO_LOGPROB}
_RAGGED = (*PER_TOKEN, "messages")
_TEXT_FIELDS = (
    *("messages", "errors", "metrics", "env", "key"),
    *("overrides", "group_overrides", "generation_params", "images"),
)
MAX_MIB = 4096
"""The default limit on a group's expanded size. No request or line of a dump can hold such a group."""


@dataclass(frozen=True)
class SerializedGroup:
    """A group whose per-token fields are arrays, so that no process creates a Python object per token."""

    metadata: ScoredDataGroup
    """The group without its per-token fields."""
    arrays: Arrays

    @classmethod
    def of(cls, group: ScoredDataGroup) -> Self:
        emptied = {name: ScoredDataGroup.model_fields[name].default for name in PER_TOKEN}
        return cls(_encodable(group).model_copy(update=emptied), arrays_of(group))

    @classmethod
    def from_recorded(cls, pairs: Sequence[tuple[Episode, list[RecordedTrace]]], temperature: float) -> Self:
        """Build the same group as `ScoredDataGroup.from_episodes`, without converting arrays to lists."""
        traces = [trace for episode, recorded in pairs if episode.reward is not None for trace in recorded]
        per_token = [trace.per_token() for trace in traces]
        arrays = {"tokens": [trace.tokens for trace in traces]}
        for index, name in enumerate(["masks", "inference_logprobs", "versions"]):
            arrays[name] = [fields[index] for fields in per_token]
        if any(trace.lacks_logprobs() for trace in traces):
            del arrays["inference_logprobs"]
        return cls(_encodable(ScoredDataGroup.without_tokens(pairs, temperature)), arrays)

    @classmethod
    def read(cls, body: bytes | str, max_mib: int | None = None) -> Self:
        """Parse the output of `to_bytes`, or the JSON text that a store of format 1 holds.

        `max_mib` limits the size that the group has once its shared prefixes are expanded. Raises
        `ValueError` if the body is not a group, or is over the limit.
        """
        if isinstance(body, str):
            return cls.of(ScoredDataGroup.model_validate_json(body))
        tensors = _load(body)
        metadata = _metadata(tensors, max_mib)
        names = [name for name in PER_TOKEN if name in tensors]
        arrays = {key: ragged.unflatten(key, tensors, PER_TOKEN[key], _FILLERS.get(key)) for key in names}
        return cls(metadata, arrays)

    def to_bytes(self, compact: bool = True) -> bytes:
        """Serialize the group. If `compact`, shared prefixes and leading filler values are left out."""
        tensors: ragged.Tensors = {}
        excluded = set(PER_TOKEN)
        for name, rows in self.arrays.items():
            prefixes = _omitted_prefixes(rows, _FILLERS.get(name)) if compact else None
            tensors |= ragged.flatten(name, rows, PER_TOKEN[name], prefixes)
        if compact and (messages := self.metadata.messages):
            chats = [_blob(pydantic_core.to_json(chat, inf_nan_mode="null")) for chat in messages]
            tensors |= ragged.flatten("messages", chats, np.uint8, ragged.shared_prefixes(chats))
            excluded.add("messages")
        # `model_dump_json` would write NaN and infinity as null, which `read` refuses in place of a number.
        tensors["head"] = _blob(pydantic_core.to_json(self.metadata.model_dump(exclude=excluded)))
        return safetensors.save(tensors)

    def check(self) -> None:
        """Make the same checks as `ScoredDataGroup.check`."""
        check_shape(self.metadata, self.arrays, None, None)
        check_supported(self.metadata)

    def group(self) -> ScoredDataGroup:
        """Return the full group, with its per-token fields as lists."""
        lists = {name: [row.tolist() for row in rows] for name, rows in self.arrays.items()}
        return self.metadata.model_copy(update=lists)

    def fields(self) -> dict[str, Any]:
        """Return the group's fields for `to_json`.

        Floats are widened to 64 bits, because the JSON of a 32-bit float would parse to a different number.
        """
        wide = {name: [np.asarray(r, PER_TOKEN[name]) for r in rows] for name, rows in self.arrays.items()}
        # Pydantic writes the other fields, because a message may hold an integer of over 64 bits, which
        # orjson rejects.
        others = self.metadata.model_dump(mode="json").items()
        return {name: orjson.Fragment(pydantic_core.to_json(value)) for name, value in others} | wide

    def outcome(self, env: str, version: int) -> Outcome:
        """Summarize the group. `version` is used if its tokens have no weight versions."""
        oldest = self.oldest_version()
        return Outcome(
            env=env,
            version=version if oldest is None else oldest,
            rewards=list(self.metadata.rewards().values()),
            sampled_tokens=sum(int((mask != NO_LOSS).sum()) for mask in self.arrays["masks"]),
            metrics=self.metadata.metrics,
            errors=self.metadata.errors,
        )

    def oldest_version(self) -> int | None:
        sampled = (row[row >= 0] for row in self.arrays.get("versions", []))
        return min((int(row.min()) for row in sampled if len(row)), default=None)


AnyGroup = ScoredDataGroup | SerializedGroup


def read_metadata(body: bytes | str) -> ScoredDataGroup:
    """Return `SerializedGroup.read(body).metadata`, without rebuilding or checking the per-token fields."""
    return SerializedGroup.read(body).metadata if isinstance(body, str) else _metadata(_load(body), None)


def _metadata(tensors: ragged.Tensors, max_mib: int | None) -> ScoredDataGroup:
    """Check a group's set of tensors and its size, and return the group without its per-token fields."""
    if not {"tokens", "masks"} <= tensors.keys():
        raise ValueError("a group needs tokens and masks")
    present = [name for name in _RAGGED if name in tensors]
    known = {"head", *(name + part for name in present for part in ("", ".lengths", ".shared", ".like"))}
    if unknown := tensors.keys() - known:
        raise ValueError(f"the tensor {min(unknown)!r:.60} belongs to no per-token field of the group")
    max_mib = MAX_MIB if max_mib is None else max_mib
    if sum(ragged.full_size(name, tensors) for name in present) > max_mib << 20:
        raise ValueError(f"the group expands to over {max_mib} MiB. Send less, or raise api.max_body_mib")
    metadata = ScoredDataGroup.model_validate_json(tensors["head"].tobytes())
    if misplaced := [name for name in PER_TOKEN if getattr(metadata, name)]:
        raise ValueError(f"{misplaced[0]} must be a tensor, and not a part of head")
    if "messages" in tensors:
        chats = (row.tobytes() for row in ragged.unflatten("messages", tensors, np.uint8, None))
        try:
            metadata.messages = [pydantic_core.from_json(chat, allow_inf_nan=False) for chat in chats]
        except ValueError as error:
            raise ValueError(f"each entry of messages must be JSON: {error}") from None
    return metadata


def as_serialized(group: AnyGroup) -> SerializedGroup:
    return group if isinstance(group, SerializedGroup) else SerializedGroup.of(group)


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def serialize_batch(metadata: Batch, bodies: Iterable[bytes | str]) -> bytes:
    """Write a batch as one safetensors file, with every sequence in full. `metadata` has no groups."""
    expanded = (SerializedGroup.read(body).to_bytes(compact=False) for body in bodies)
    groups = {str(index): _blob(body) for index, body in enumerate(expanded)}
    return safetensors.save({"head": _blob(metadata.model_dump_json().encode())} | groups)


def deserialize_batch(body: bytes) -> Batch:
    """Parse the output of `serialize_batch`. Raises `ValueError` if the body is not a batch."""
    tensors = _load(body)
    batch = Batch.model_validate_json(tensors.pop("head").tobytes())
    if tensors.keys() != {str(index) for index in range(len(tensors))}:
        raise ValueError("the groups of a batch must be tensors that are numbered from 0")
    batch.groups = [SerializedGroup.read(tensors[str(n)].tobytes()).group() for n in range(len(tensors))]
    return batch


def _encodable(group: ScoredDataGroup) -> ScoredDataGroup:
    """Return a copy of the group whose texts can be written as UTF-8."""
    try:
        texts = {name: well_formed(group[name]) for name in _TEXT_FIELDS if name in group}
    except RecursionError:
        raise ValueError("a message or an override is nested too deeply, or contains itself") from None
    return group.model_copy(update=texts)


def _omitted_prefixes(rows: list[NDArray[Any]], filler: float | None) -> list[ragged.Prefix]:
    return ragged.shared_prefixes(rows) if filler is None else ragged.filler_prefixes(rows, filler)


def _load(body: bytes) -> dict[str, NDArray[Any]]:
    try:
        tensors = safetensors.load(body)
    except Exception as error:  # safetensors's own type, or numpy's for a dtype that numpy lacks
        raise ValueError(f"the body is not safetensors: {error}") from None
    if "head" not in tensors:
        raise ValueError("the body has no tensor called head")
    return tensors


def _blob(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)
