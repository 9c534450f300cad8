"""Reading rows from a data file, a folder of them, or a Hugging Face dataset."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from envlib.data.arrow_rows import BATCH_ROWS, arrow_values, batch_values, parquet_values
from envlib.data.csv_rows import csv_values
from envlib.data.file_names import EXTENSIONS, data_files, find_file, split_name
from envlib.data.fingerprints.reads import observed
from envlib.data.folders import folder_files
from envlib.data.json_rows import json_values
from envlib.data.keys import field_names, nested_objects
from envlib.data.record import Record
from envlib.data.text import open_text, read_start
from envlib.runtime.errors import DistaffError, first_line

__all__ = [
    "BATCH_ROWS",
    "EXTENSIONS",
    "data_files",
    "find_file",
    "read_dataset",
    "read_rows",
    "source_files",
    "split_name",
]

_DATASET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::(\w+))?")


def read_rows(source: str | Path, columns: Collection[str]) -> Iterator[Record]:
    """Yield the rows of a data source one at a time, without loading a whole file into memory.

        def tasks(self, split):
            records = read_rows(f"data/{split}.jsonl", ("question", "answer"))
            return [(record.need("question"), record.need("answer")) for record in records]

    Args:
        source: A JSON, JSONL, CSV, TSV, parquet or Arrow file, which may be compressed; a folder of such
            files, or one from `save_to_disk` or `hf download`, as `folder[:config[:split]]`; or a Hugging
            Face dataset, as `owner/name[:config[:split]]`. The default split is `train`.
        columns: Column names in lower case. A CSV file's header is the first line that has two of them.

    Raises:
        DistaffError: If the source is missing, empty or malformed. The message names the file and the row.
    """
    files = source_files(source)
    if not files and (name := _DATASET.fullmatch(str(source))):
        rows = _records(read_dataset(*name.groups()))
    else:
        rows = (row for file in files for row in _read_file(file, columns))
    rows = observed(str(source), rows)
    if (first := next(rows, None)) is None:
        raise DistaffError(f"{source} holds no rows. Data files are JSON, JSONL, CSV, parquet or Arrow")
    yield first
    yield from rows


def source_files(source: str | Path) -> list[Path]:
    """Return the files that `read_rows` reads for a source, in order. A dataset on the Hub has none.

    Raises:
        DistaffError: If the source is missing, or is a folder without the config or the split.
    """
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return [path]
    for colons in range(3):  # the folder's own name may have colons too
        name, *choice = str(source).rsplit(":", colons)
        if (name or not colons) and (folder := Path(name).expanduser()).is_dir():
            config, split, *_ = [*choice, None, None]
            return folder_files(folder, config, split)
    if _DATASET.fullmatch(str(source)) and not split_name(path)[1]:
        return []
    raise DistaffError(f"there is no data file or folder '{source}' (looked from {Path.cwd()})")


def _read_file(path: Path, columns: Collection[str]) -> Iterator[Record]:
    if path.is_symlink() and not path.exists():
        raise DistaffError(f"{path} links to a missing file. Copy the folder with `cp -rL`, or download it")
    if not path.is_file():
        raise DistaffError(f"{path} is not a regular file. Save the rows to a file first")
    magic, extension = read_start(path), split_name(path)[1]
    if magic.startswith(b"PK\x03\x04"):
        raise DistaffError(f"{path} is a zip file or a workbook. Extract it, or save it as CSV")
    if magic.startswith(b"version https://git-lfs"):
        raise DistaffError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`")
    if extension == ".parquet" or magic.startswith(b"PAR1"):
        return _records(parquet_values(path))
    if extension == ".arrow" or magic.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return _records(arrow_values(path, is_stream=not magic.startswith(b"ARROW1")))
    with open_text(path) as file:
        start = file.read(4096).lstrip()
    if "json" in extension or (not extension and start.startswith(("{", "["))):
        return _records(json_values(path))
    return _records(csv_values(path, columns), flat=True) if start else iter(())


def _records(values: Iterator[tuple[str, Any]], flat: bool = False) -> Iterator[Record]:
    for where, value in values:
        if not isinstance(value, dict):
            raise DistaffError(f"{where}: a row must be an object with named fields, but is {value!r:.40}")
        try:
            fields = dict(zip(field_names(value), map(nested_objects, value.values()), strict=True))
        except RecursionError:
            raise DistaffError(f"{where}: the row is nested too deeply") from None
        yield Record(where, fields, flat, tuple(value))


def read_dataset(name: str, config: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the location and the fields of each row of a Hugging Face dataset."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # the hub's clients raise many unrelated types
        raise DistaffError(
            f"'{name}' is not a file or folder, and did not load as a Hugging Face dataset. Set env.data to "
            f"a local copy ({first_line(error)})"
        ) from None
    yield from batch_values(name, dataset.with_format("arrow").iter(BATCH_ROWS))
