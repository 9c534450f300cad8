"""Reads part of a tensor from a safetensors file, and builds the header of a file that is streamed to disk.

The safetensors library writes only tensors that are all in memory, and cannot read into an existing buffer.
This module treats every tensor as a matrix, so that a shard is a range of rows and columns. Large tensors are
read and written in pieces: runs of rows of at most `piece_bytes`.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return a shape as (rows, columns). The last dimension gives the columns. A vector is one column."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def as_matrix(tensor: Tensor) -> Tensor:
    """Return a view of the tensor with its `matrix_shape`. Writing to the view changes the tensor."""
    return tensor.view(matrix_shape(tensor.shape))


@dataclass(frozen=True)
class Region:
    """A rectangular block of a tensor that is viewed as a matrix."""

    rows: range
    columns: range

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Region":
        return cls(*map(range, matrix_shape(shape)))

    def select(self, matrix: Tensor) -> Tensor:
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def within(inner: range, outer: range) -> slice:
    """Return the slice that selects the rows `inner` from a tensor that holds the rows `outer`."""
    return slice(inner.start - outer.start, inner.stop - outer.start)


def pieces(rows: range, row_bytes: int, piece_bytes: int) -> Iterator[range]:
    """Split rows into runs of at most `piece_bytes`, or of one row if that is larger."""
    step = max(1, piece_bytes // max(1, row_bytes))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without copying it."""
    return tensor.view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class StoredTensor:
    """The location, dtype and shape of one tensor in a safetensors file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self._read_rows(tensor, 0)
        return tensor

    def copy_to(self, target: Tensor, region: Region, piece_bytes: int) -> None:
        """Fill the matrix `target`, of any dtype and on any device, with a region of this tensor."""
        width = matrix_shape(self.shape)[1]
        if target.is_cpu and target.dtype == self.dtype and len(region.columns) == width:
            self._read_rows(target, region.rows.start)
            return
        for rows in pieces(region.rows, width * self.dtype.itemsize, piece_bytes):
            piece = torch.empty((len(rows), width), dtype=self.dtype, pin_memory=target.is_cuda)
            self._read_rows(piece, rows.start)
            target[within(rows, region.rows)] = piece[:, region.columns.start : region.columns.stop]

    def _read_rows(self, target: Tensor, first_row: int) -> None:
        # The file is not memory-mapped, because its pages would then count as this process's memory.
        with self.path.open("rb") as file:
            file.seek(self.offset + first_row * matrix_shape(self.shape)[1] * self.dtype.itemsize)
            if target.numel() and file.readinto(raw_bytes(target)) != target.nbytes:
                raise SafetensorError(f"{self.path} is truncated")


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Return the tensors of these files by name. Only the headers are read."""
    tensors = {}
    for path in paths:
        # `safe_open` is called only to validate the header.
        with safe_open(path, "pt", backend="pread"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise SafetensorError(f"{name} in {path} has the unsupported type {entry['dtype']}")
            offset = 8 + length + entry["data_offsets"][0]
            tensors[name] = StoredTensor(path, offset, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return tensors


def as_meta(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a meta tensor with the shape and dtype of each stored tensor."""
    return {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}


def model_files(folder: Path) -> list[Path]:
    """Return the weight files that `from_pretrained` would read from a folder."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def file_header(tensors: dict[str, Tensor]) -> bytes:
    """Return the header of a file that stores these tensors in this order. They may be meta tensors."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # loaders that map the file need aligned tensors
    return len(text).to_bytes(8, "little") + text
