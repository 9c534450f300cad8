"""Streaming a batch to the trainer one group at a time, so that neither side holds a second copy."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from envlib.types.protocol import Batch, DataCursor, Outcome
from envlib.types.serialization import SerializedGroup

STREAM_TYPE = "application/x-distaff-batch"
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class SerializedBatch:
    """A `Batch` whose groups keep their per-token fields as arrays."""

    step: int
    outcomes: list[Outcome]
    groups: list[SerializedGroup]
    places: dict[str, DataCursor]

    def to_batch(self) -> Batch:
        groups = [group.group() for group in self.groups]
        return Batch(step=self.step, outcomes=self.outcomes, groups=groups, places=self.places)


def write_stream(metadata: Batch, bodies: Iterable[bytes | str]) -> Iterator[bytes]:
    """Yield the frames of a batch, each preceded by its length.

    The first frame is `metadata`, which has no groups. One frame follows for each stored group in `bodies`,
    and an empty frame ends the stream.
    """
    yield _frame(metadata.model_dump_json().encode())
    for body in bodies:
        yield _frame(SerializedGroup.read(body).to_bytes() if isinstance(body, str) else body)
    yield _frame(b"")


def read_stream(chunks: Iterable[bytes]) -> SerializedBatch:
    """Decode each group as it arrives.

    Raises `EOFError` if the stream ends early, and `ValueError` if a frame is invalid.
    """
    frames = _frames(chunks)
    metadata = Batch.model_validate_json(next(frames, b""))
    groups = [SerializedGroup.read(frame) for frame in frames]
    return SerializedBatch(metadata.step, metadata.outcomes, groups, metadata.places)


def _frame(content: bytes) -> bytes:
    return _LENGTH.pack(len(content)) + content


def _frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    unread = bytearray()
    for chunk in chunks:
        unread += chunk
        while len(unread) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(unread)
            if not length:
                return
            if len(unread) < (end := _LENGTH.size + length):
                break
            yield bytes(unread[_LENGTH.size : end])
            del unread[:end]
    raise EOFError("the stream ended before the batch was complete")
