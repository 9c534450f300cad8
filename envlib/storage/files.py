"""Reading text files in common encodings, and writing files atomically."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from envlib.runtime.errors import DistaffError


def read_text(path: Path, max_bytes: int) -> str:
    """Read a small text file, whichever editor saved it. Line endings become `\\n`.

    Args:
        path: A file in UTF-8, with or without a byte order mark, or in UTF-16 with one.
        max_bytes: The largest size that is accepted.

    Raises:
        DistaffError: If the file is too large or has another encoding.
    """
    size = path.stat().st_size
    if size > max_bytes:
        raise DistaffError(f"{path} has {size:,} bytes, but the limit for such a file is {max_bytes:,}")
    raw = path.read_bytes()
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DistaffError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8") from None


def existing_path(value: object) -> Path | None:
    """Return the resolved path of the file or folder that a value names, or `None` for any other value."""
    try:
        return Path(value).expanduser().resolve(strict=True) if isinstance(value, str) and value else None
    except (OSError, ValueError, RuntimeError):  # a text may be too long for a path, or start with a tilde
        return None


@contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file that replaces `path` only if the block succeeds, and once it is on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace the contents of a file atomically."""
    with atomic_write(path) as file:
        file.write(text)


def commit(partial: Path, final: Path) -> None:
    """Sync a file or folder and rename it, so that a power failure leaves it complete or absent."""
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    partial.replace(final)
    _sync(final.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
