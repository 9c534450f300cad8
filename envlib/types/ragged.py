"""Storing rows of unequal length in flat tensors, without shared prefixes or leading filler values.

For a field NAME, row i has `NAME.lengths[i]` entries. Its first `NAME.shared[i]` entries equal those of the
earlier row `NAME.like[i]`, or equal the field's filler value if `NAME.like[i]` is -1. The tensor `NAME` is
the concatenation of all the other entries.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envlib.types.prefixes import earlier_neighbours, shared_length

Tensors = dict[str, NDArray[Any]]
Prefix = tuple[int, int]
"""A row's `shared` and `like`."""

FILLER = -1
ROW_BYTES = 256
"""Roughly what a row costs apart from its entries, so that a great many empty rows count as large."""


def shared_prefixes(rows: Sequence[NDArray[Any]]) -> list[Prefix]:
    """Return the longest prefix that each row shares with an earlier row."""
    return [
        max(((shared_length(row, rows[other]), other) for other in others), default=(0, FILLER))
        for row, others in zip(rows, earlier_neighbours(rows), strict=True)
    ]


def filler_prefixes(rows: Sequence[NDArray[Any]], filler: float) -> list[Prefix]:
    """Return the run of filler values with which each row begins."""
    differences = (row != filler for row in rows)
    return [(int(differ.argmax()) if differ.any() else len(differ), FILLER) for differ in differences]


def flatten(name: str, rows: Sequence[NDArray[Any]], dtype: Any, prefixes: list[Prefix] | None) -> Tensors:
    """Return the tensors of one field. If `prefixes` is `None`, every entry is written."""
    tensors: Tensors = {f"{name}.lengths": np.array([len(row) for row in rows], np.int64)}
    if prefixes:
        rows = [row[shared:] for row, (shared, _) in zip(rows, prefixes, strict=True)]
        tensors[f"{name}.shared"], tensors[f"{name}.like"] = np.array(prefixes, np.int64).T.copy()
    return tensors | {name: _narrowed(np.concatenate(rows) if rows else np.zeros(0, dtype))}


def full_size(name: str, tensors: Tensors) -> int:
    """Return the number of bytes that `unflatten` would allocate."""
    lengths = _integers(tensors, f"{name}.lengths")
    entries = int(lengths.sum(dtype=np.float64))  # a sum of integers could overflow
    return entries * tensors[name].itemsize + len(lengths) * ROW_BYTES


def unflatten(name: str, tensors: Tensors, dtype: Any, filler: float | None) -> list[NDArray[Any]]:
    """Rebuild the rows of a field. Raises a `ValueError` that names the tensor if they are inconsistent."""
    values, lengths = tensors[name], _integers(tensors, f"{name}.lengths").tolist()
    if values.ndim != 1 or values.dtype.kind != np.dtype(dtype).kind:
        raise ValueError(f"{name} must be a 1-D tensor of {np.dtype(dtype)}, or of a narrower dtype")
    shares, likes = [0] * len(lengths), [FILLER] * len(lengths)
    if f"{name}.shared" in tensors:
        shares = _integers(tensors, f"{name}.shared").tolist()
        likes = _integers(tensors, f"{name}.like", FILLER).tolist()
    if not len(lengths) == len(shares) == len(likes) or sum(lengths) - sum(shares) != len(values):
        raise ValueError(f"{name}.lengths must add up to the {len(values)} stored entries plus {name}.shared")
    buffer = np.empty(sum(lengths), values.dtype)
    rows = [buffer[start:end] for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
    start = 0
    for index, (row, shared, like) in enumerate(zip(rows, shares, likes, strict=True)):
        if like == FILLER:
            available = 0 if filler is None else shared
        else:
            available = lengths[like] if like < index else -1
        if shared > min(available, len(row)):
            raise ValueError(f"{name}.shared[{index}] must fit in its row and in the earlier row it copies")
        if shared:
            row[:shared] = filler if like == FILLER else rows[like][:shared]
        end = start + len(row) - shared
        row[shared:], start = values[start:end], end
    return rows


def _integers(tensors: Tensors, name: str, minimum: int = 0) -> NDArray[Any]:
    array = tensors.get(name)
    if array is None or array.ndim != 1 or array.dtype.kind != "i" or array.min(initial=minimum) < minimum:
        raise ValueError(f"{name} must be a 1-D tensor of integers that are at least {minimum}")
    return array


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Cast to the smallest dtype that represents every value exactly."""
    dtypes = {"f": (np.float32,), "i": (np.int8, np.int16, np.int32)}.get(values.dtype.kind, ())
    with np.errstate(over="ignore"):
        casts = (values.astype(dtype) for dtype in dtypes)
        return next((cast for cast in casts if np.array_equal(cast, values)), values)
