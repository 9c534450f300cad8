"""The binary form of groups and batches, in which they travel and are stored: safetensors, never pickle."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import orjson
import pydantic_core
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from envlib.checks import PER_TOKEN, Arrays, arrays_of
from envlib.episode import NO_LOSS
from envlib.group import ScoredDataGroup
from envlib.protocol import Batch, Outcome

MEDIA_TYPE = "application/x-safetensors"


@dataclass(frozen=True)
class PackedGroup:
    """A group whose per-token fields are arrays, so that the API never makes an object for each token."""

    head: ScoredDataGroup
    """The other fields."""
    arrays: Arrays

    @classmethod
    def of(cls, group: ScoredDataGroup) -> Self:
        emptied = {name: ScoredDataGroup.model_fields[name].default for name in PER_TOKEN}
        return cls(group.model_copy(update=emptied), arrays_of(group))

    @classmethod
    def read(cls, body: bytes | str) -> Self:
        """From `to_bytes`, or from the JSON text that a store of format 1 holds."""
        if isinstance(body, str):
            return cls.of(ScoredDataGroup.model_validate_json(body))
        tensors = _load(body)
        arrays = {name: _rows(name, tensors) for name in PER_TOKEN if name in tensors}
        if not {"tokens", "masks"} <= arrays.keys():
            raise ValueError("a group needs tokens and masks")
        return cls(ScoredDataGroup.model_validate_json(tensors["head"].tobytes()), arrays)

    def to_bytes(self) -> bytes:
        tensors = {"head": _blob(self.head.model_dump_json(exclude=set(PER_TOKEN)).encode())}
        for name, rows in self.arrays.items():
            tensors[name] = _narrowed(np.concatenate(rows) if rows else np.zeros(0, PER_TOKEN[name]))
            tensors[f"{name}.lengths"] = np.array([len(row) for row in rows], np.int64)
        return safetensors.save(tensors)

    def group(self) -> ScoredDataGroup:
        lists = {name: [row.tolist() for row in rows] for name, rows in self.arrays.items()}
        return self.head.model_copy(update=lists)

    def fields(self) -> dict[str, Any]:
        """For `to_json`. Floats go at full width, or a reader would get other numbers than were sent."""
        wide = {name: [np.asarray(r, PER_TOKEN[name]) for r in rows] for name, rows in self.arrays.items()}
        # orjson writes no integer of over 64 bits, which a message may hold.
        others = self.head.model_dump(mode="json").items()
        return {name: orjson.Fragment(pydantic_core.to_json(value)) for name, value in others} | wide

    def outcome(self, env: str, version: int) -> Outcome:
        """`version` stands in if its tokens have none."""
        oldest = self.oldest_version()
        return Outcome(
            env=env,
            version=version if oldest is None else oldest,
            rewards=list(self.head.rewards().values()),
            sampled_tokens=sum(int((mask != NO_LOSS).sum()) for mask in self.arrays["masks"]),
            metrics=self.head.metrics,
            errors=self.head.errors,
        )

    def oldest_version(self) -> int | None:
        sampled = (row[row >= 0] for row in self.arrays.get("versions", []))
        return min((int(row.min()) for row in sampled if len(row)), default=None)


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def pack_batch(head: Batch, bodies: list[bytes | str]) -> bytes:
    """`head` has no groups. They go as they are stored."""
    whole = (PackedGroup.read(body).to_bytes() if isinstance(body, str) else body for body in bodies)
    groups = {str(number): _blob(body) for number, body in enumerate(whole)}
    return safetensors.save({"head": _blob(head.model_dump_json().encode())} | groups)


def unpack_batch(body: bytes) -> Batch:
    tensors = _load(body)
    batch = Batch.model_validate_json(tensors.pop("head").tobytes())
    batch.groups = [PackedGroup.read(tensors[str(n)].tobytes()).group() for n in range(len(tensors))]
    return batch


def _load(body: bytes) -> dict[str, NDArray[Any]]:
    try:
        tensors = safetensors.load(body)
    except Exception as error:  # its own type, or numpy's for a kind of number that numpy lacks
        raise ValueError(f"the body is not safetensors: {error}") from None
    if "head" not in tensors:
        raise ValueError("the body has no tensor called head")
    return tensors


def _rows(name: str, tensors: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    values, lengths = tensors[name], tensors.get(f"{name}.lengths")
    if values.ndim != 1 or values.dtype.kind != np.dtype(PER_TOKEN[name]).kind:
        raise ValueError(f"{name} must be one row of {np.dtype(PER_TOKEN[name])}, or of a narrower kind")
    counts = (
        lengths.tolist() if lengths is not None and lengths.ndim == 1 and lengths.dtype.kind == "i" else [-1]
    )
    if min(counts, default=0) < 0 or sum(counts) != len(values):
        raise ValueError(
            f"{name}.lengths must be integers that add up to the {len(values)} entries of {name}"
        )
    return np.split(values, np.cumsum(counts)[:-1]) if counts else []


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """In the fewest bytes that lose nothing."""
    kinds = (np.float32,) if values.dtype.kind == "f" else (np.int8, np.int16, np.int32)
    with np.errstate(over="ignore"):
        narrow = (values.astype(kind) for kind in kinds)
        return next((one for one in narrow if np.array_equal(one, values)), values)


def _blob(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)
