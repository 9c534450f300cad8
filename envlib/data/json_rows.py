"""Streaming the values of a JSON array or a JSONL file. The format is detected from the content."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from envlib.data.text import MAX_ROW_CHARACTERS, open_text
from envlib.runtime.errors import DistaffError

BLOCK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value's location and the value. The location is a line, or a 0-based row of an array."""
    with open_text(path) as file:
        stream, row = _Stream(path, file), None
        while character := stream.peek():
            if character == ("[" if row is None else "]"):
                stream.advance(stream.position + 1)
                row = 0 if row is None else None
            elif row is None:
                yield f"{path}, line {stream.line}", stream.value()
            else:
                yield f"{path}, row {row}", stream.value()
                row += 1
        if row is not None:
            raise DistaffError(
                f"{path} is truncated: its array is not closed after {row} rows. Copy it again"
            )


class _Stream:
    """Parses JSON values from a file that is read in blocks."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.position, self.line = 0, 1
        self._path, self._file, self._text, self._decoder = path, file, "", json.JSONDecoder()

    def peek(self) -> str:
        """Skip to the next value and return its first character, or an empty string at the end."""
        while True:
            separator = _BETWEEN_VALUES.match(self._text, self.position)
            self.advance(separator.end() if separator else self.position)
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - len("-Infinity")
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self._error(self.line, "nested too deeply, or a number is too long") from None
            else:
                self.advance(end)
                return value

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Read at least as much again as is still unparsed, so that a long row is parsed only a few times."""
        unparsed = self._text[self.position :]
        if len(unparsed) >= MAX_ROW_CHARACTERS:
            raise self._error(self.line, f"a row may have {MAX_ROW_CHARACTERS:,} characters at most")
        if more := self._file.read(max(BLOCK_CHARACTERS, len(unparsed))):
            self._text, self.position = unparsed + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> DistaffError:
        line = self.line + self._text.count("\n", self.position, error.pos)
        near = self._text[max(0, error.pos - 20) : error.pos + 20]
        advice = "JSON has double quotes, and no comments or trailing commas"
        return self._error(line, f"not valid JSON near {near!r} ({error.msg}). {advice}")

    def _error(self, line: int, problem: str) -> DistaffError:
        return DistaffError(f"{self._path}, line {line}: {problem}")
