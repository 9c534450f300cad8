"""Recognizing data files by their names."""

import re
from pathlib import Path

EXTENSIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_COMPRESSION = re.compile(r"\.(?:gz|bz2|xz|zstd?|lz4)$")


def data_files(folder: Path) -> list[Path]:
    """Return the data files directly inside a folder, sorted by name, without hidden files.

    `source_files` returns the files that `read_rows` reads, which may be those of one split.
    """
    return [path for path in sorted(folder.iterdir()) if split_name(path)[1] and path.name[0] != "."]


def find_file(folder: Path, stem: str) -> Path | None:
    """Return the data file in `folder` whose name without its extension is `stem`, or `None`.

    `stem` must be in lower case. If several formats exist, JSON is preferred, as the others are made from it.
    """
    matches = [path for path in data_files(folder) if split_name(path)[0] == stem] if folder.is_dir() else []
    return min(matches, key=lambda path: EXTENSIONS.index(split_name(path)[1]), default=None)


def split_name(path: Path) -> tuple[str, str]:
    """Return a file's name without its extension, and the extension, both in lower case.

    A compression suffix, such as `.gz`, is ignored. The extension is empty unless it is that of a data file,
    such as `.jsonl`.
    """
    name = _COMPRESSION.sub("", path.name.lower())
    extension = next((extension for extension in EXTENSIONS if name.endswith(extension)), "")
    return name.removesuffix(extension), extension
