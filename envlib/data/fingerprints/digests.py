"""Digests of tasks, rows and files. They are the same in every process, and wherever the files are."""

import csv
import dataclasses
import functools
import hashlib
import inspect
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import orjson
from pydantic import BaseModel

from envlib.data.record import Record
from envlib.data.spool import Spooled
from envlib.data.text import open_bytes, open_text
from envlib.runtime.errors import DistaffError
from envlib.runtime.user_code.sources import is_library_file, module_file

MAX_DEPTH = 40
MAX_PARSED_BYTES = 32 << 20
"""A larger file is compared by its bytes, because parsing it a second time would slow every start."""
MAX_TABLE_BYTES = 256 << 20
"""A larger table is compared by evenly spaced runs of its rows."""
TABLE_ROWS = 256
_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}")


def short_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of a SHA-256 digest."""
    return hashlib.sha256(content).hexdigest()[:16]


class Digester:
    """Digests any Python value by its contents, ignoring memory addresses and the order of sets and keys.

    An object that many values share is visited once. The objects in `ignored` are not looked into.
    """

    def __init__(self, ignored: Iterable[object] = ()) -> None:
        # Each object is kept with its digest, so that no other object can take its id.
        self._seen: dict[int, tuple[object, str]] = {id(value): (value, "ignored") for value in ignored}

    def __call__(self, value: Any, depth: int = 0) -> str:
        if value is None or type(value) in (bool, float):
            return repr(value)
        if type(value) is int:
            return hex(value)  # `repr` refuses a very long integer
        if type(value) is str and len(value) < 64 and not value.startswith("/"):
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            text = self._describe(value, depth + 1) if depth < MAX_DEPTH else "deep"
            self._seen[id(value)] = value, short_digest(text.encode(errors="surrogatepass"))
        return self._seen[id(value)][1]

    def _describe(self, value: Any, depth: int) -> str:
        if isinstance(value, str | PurePath):
            return _describe_text(str(value))
        if isinstance(value, Spooled):
            return value.read()
        if isinstance(value, list | tuple | deque):
            return f"[{','.join(self(item, depth) for item in value)}]"
        if isinstance(value, Set):
            return f"<{','.join(sorted(self(item, depth) for item in value))}>"
        if isinstance(value, dict):
            pairs = (f"{self(key, depth)}:{self(item, depth)}" for key, item in value.items())
            return f"{{{','.join(sorted(pairs))}}}"
        try:
            contents = _contents(value)
        except Exception:  # the methods of the author's objects can raise anything
            contents = None
        return f"{type(value).__name__}({self(contents, depth)})"


def _describe_text(text: str) -> str:
    """Describe an absolute path by its name and size, so that moving the file changes nothing."""
    with suppress(OSError):  # a text may be too long for a path
        if text.startswith("/") and (path := Path(text)).exists():
            return f"{path.name} {path.is_file() and path.stat().st_size}"
    return text


def _contents(value: Any) -> Any:
    """Return plainer values that say what an object holds."""
    if isinstance(value, Record):
        return value.fields
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, value.__defaults__, cells]
    if inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    if isinstance(value, bytes | bytearray):
        return short_digest(bytes(value))
    if isinstance(value, BaseModel):
        return dict(value)
    cls: type = type(value)
    if dataclasses.is_dataclass(value) or _has_plain_attributes(cls):
        return object.__getstate__(value)  # its __dict__ and its slots
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("to_dict", "tolist", "tobytes"):  # data frames, arrays and images abbreviate their repr
        if hasattr(value, method):
            return getattr(value, method)()
    return _ADDRESS.sub("", repr(value))


@functools.lru_cache(maxsize=256)
def _has_plain_attributes(cls: type) -> bool:
    """Whether a class is the user's own, or has no repr that says what an instance holds."""
    file = module_file(cls.__module__)
    has_repr = any("__repr__" in vars(base) for base in cls.__mro__[:-1])
    return not has_repr or cls.__name__ == "SimpleNamespace" or bool(file and not is_library_file(file))


def row_bytes(row: Any) -> bytes:
    """Return bytes that identify a row of plain values. This is much faster than a `Digester`."""
    try:
        return orjson.dumps(row, option=orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE)
    except TypeError:  # the row has bytes, a lone surrogate or a very large integer
        return Digester()(row).encode()


def table_digest(table: Any) -> str:
    """Return a digest of the rows of an Arrow table, which does not depend on their order."""
    starts = range(0, table.num_rows, TABLE_ROWS * (1 + table.nbytes // MAX_TABLE_BYTES))
    rows = (row for start in starts for row in table.slice(start, TABLE_ROWS).to_pylist())
    return short_digest(f"{table.num_rows} {sum(int(short_digest(row_bytes(r)), 16) for r in rows)}".encode())


def file_digest(path: Path) -> str:
    """Return a digest of a file. For a data file, it ignores the compression, the spacing and the quoting."""
    try:
        if path.stat().st_size <= MAX_PARSED_BYTES and (rows := _parsed(path)) is not None:
            digest = hashlib.sha256()
            for row in rows:
                digest.update(row_bytes(row))
            return digest.hexdigest()[:16]
    except (ValueError, RecursionError, csv.Error, DistaffError):
        pass  # The environment reads this file in a way of its own.
    digest = hashlib.sha256()
    with open_bytes(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:16]


def _parsed(path: Path) -> Iterable[Any] | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        import pyarrow.parquet

        batches = pyarrow.parquet.ParquetFile(path).iter_batches(TABLE_ROWS)
        return (row for batch in batches for row in batch.to_pylist())
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv"):
        return None
    with open_text(path) as file:
        if suffix == ".json":
            return [json.load(file)]
        return list(csv.reader(file) if suffix == ".csv" else map(json.loads, filter(str.strip, file)))
