"""Rows of data from JSON, JSONL or parquet files, a folder of them, or a Hugging Face dataset."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envlib.errors import DistaffError, first_line
from envlib.files import read_text

MAX_BYTES = 4 << 30
SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
_DATASET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::(\w+))?")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the place in it, for error messages."""
    fields: dict[str, Any]
    """Plain Python values. Keys are in lower case."""


def read_rows(source: str) -> list[Row]:
    path = Path(source).expanduser()
    if path.is_dir():
        files = [f for f in sorted(path.iterdir()) if f.suffix.lower() in SUFFIXES and f.name[0] != "."]
        found = [pair for file in files for pair in _read_file(file)]
    elif path.exists():
        found = list(_read_file(path))
    elif (name := _DATASET.fullmatch(source)) and path.suffix.lower() not in SUFFIXES:
        found = list(_read_dataset(*name.groups()))
    else:
        raise DistaffError(f"there is no data file or folder '{source}' (looked from {Path.cwd()})")
    if not found:
        raise DistaffError(f"{source} holds no rows. Data files are JSON arrays, JSONL or parquet")
    return [_row(where, value) for where, value in found]


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise DistaffError(f"{where}: a row must be an object with named fields, but is {value!r:.40}")
    try:
        return Row(where, _lower_keys(value))
    except RecursionError:
        raise DistaffError(f"{where}: the row is nested too deeply") from None


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key).strip().lower(): _lower_keys(item) for key, item in value.items()}
    return [_lower_keys(item) for item in value] if isinstance(value, list) else value


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() != ".parquet":
        return _read_json(path)
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DistaffError(f"{path} is not a readable parquet file: {first_line(error)}") from None
    return ((f"{path}, row {index}", row) for index, row in enumerate(rows))


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """An array of rows, or one row after another. The content decides, as the suffixes get mixed up."""
    text, decoder = read_text(path, MAX_BYTES), json.JSONDecoder()
    start, end, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DistaffError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON near "
                f"{text[max(0, error.pos - 10) : error.pos + 10]!r} ({error.msg}). "
                "Data files are JSON arrays, JSONL or parquet, with no comments or trailing commas"
            ) from None
        except (RecursionError, ValueError):
            raise DistaffError(f"{path}, line {line}: nested too deeply, or a number is too long") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {index}", row) for index, row in enumerate(value))
        else:
            yield f"{path}, line {line}", value


def _read_dataset(name: str, config: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # the hub's clients raise many unrelated types
        raise DistaffError(
            f"'{name}' is no file or folder, and did not load as a Hugging Face dataset: {first_line(error)}"
        ) from None
    return ((f"{name}, row {index}", row) for index, row in enumerate(dataset))
