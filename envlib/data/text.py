"""Opening a data file as a stream of bytes or text."""

import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from envlib.runtime.errors import DistaffError, first_line

MAX_ROW_CHARACTERS = 1 << 27
_UNDECODED = re.compile("[\udc80-\udcff]")
# The bytes with which each of pyarrow's compression formats starts.
_CODECS = {"zstd": rb"\x28\xb5\x2f\xfd", "lz4": rb"\x04\x22\x4d\x18", "bz2": rb"BZh\d(?:1AY&SY|\x17rE8P)"}


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open a file that may be compressed. The content decides, since downloads often keep a stale `.gz`."""
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    for codec, pattern in _CODECS.items():
        if re.match(pattern, magic):
            import pyarrow

            return cast(IO[bytes], pyarrow.input_stream(path, compression=codec))
    return path.open("rb")


def read_start(path: Path) -> bytes:
    """Return the first bytes of a file's uncompressed content, which tell its format."""
    with _damage_reported(path), open_bytes(path) as file:
        return file.read(32)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file in UTF-8, or in UTF-16 with a byte order mark. Line endings become `\\n`.

    A lone surrogate, such as half of an emoji, is read as it is. Other invalid text raises a `DistaffError`.
    """
    is_utf16 = read_start(path).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with _damage_reported(path), open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "surrogatepass")
        except UnicodeDecodeError:
            if not is_utf16:  # the decoder works in blocks, and does not know the line
                with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as lines:
                    for number, line in enumerate(lines, 1):
                        check_text(line, path, number)
            raise


def check_text(text: str, path: Path, first_line_number: int) -> str:
    """Return text that was decoded with `surrogateescape`, or raise an error if it was invalid UTF-8."""
    if _UNDECODED.search(text):
        try:
            text.encode(errors="surrogateescape").decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            line = first_line_number + error.object.count(b"\n", 0, error.start)
            raise DistaffError(
                f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8"
            ) from None
    return text


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:  # from the system, and not from a decompressor
            raise
        raise DistaffError(f"{path} is damaged or truncated: {first_line(error)}. Copy it again") from None
