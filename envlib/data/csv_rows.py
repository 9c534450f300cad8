"""Reading a CSV file. The separator and the header line are detected from the expected column names."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from envlib.data.keys import field_names, key_name
from envlib.data.text import MAX_ROW_CHARACTERS, open_text
from envlib.runtime.errors import DistaffError

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50


class MissingHeader(DistaffError):
    """No line near the top of a CSV file names the expected columns."""


def csv_values(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row's location, for error messages, and its cells by column name."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _lines(path, file)
        above, header, dialect = _find_header(path, lines, columns)
        reader, line = csv.reader(lines, strict=True, **dialect), above + 1
        try:
            for cells in reader:
                where, line = f"{path}, line {line}", above + reader.line_num + 1
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise DistaffError(
                        f"{where}: the row has {len(cells)} cells, but the header has {len(header)}. "
                        f"Put quotes around any cell that contains {dialect['delimiter']!r}"
                    )
                # The header appears again where two files were concatenated.
                if any(cell.strip() for cell in cells) and not _is_header(cells, header):
                    yield where, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise DistaffError(
                f"{path}, line {line}: not valid CSV ({error}). Close each quote, and double any in a cell"
            ) from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise DistaffError(f"{path}, line {number}: a row may have {len(line):,} characters at most")
        yield line.rstrip("\x1a")


def _is_header(cells: list[str], header: list[str]) -> bool:
    pairs = itertools.zip_longest(cells, header, fillvalue="")
    return all(key_name(cell[:200]) == key_name(name) for cell, name in pairs)


def _find_header(
    path: Path, lines: Iterator[str], columns: Collection[str]
) -> tuple[int, list[str], dict[str, Any]]:
    """Find the first line that names two expected columns, or the only one.

    Returns:
        The line's number, its names and its dialect.
    """
    expected = {key_name(column) for column in columns}
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
        for separator in SEPARATORS:
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            cells = next(csv.reader([line], **dialect), [])
            known = [name for name in map(key_name, cells) if name.partition(".")[0] in expected]
            if len(set(known)) < (1 if len(expected) == 1 else 2):
                continue
            if repeated := [name for name in known if known.count(name) > 1]:
                raise DistaffError(f"{path}, line {number}: two columns are called {repeated[0]}. Remove one")
            return number, field_names(cells), dialect
    raise MissingHeader(
        f"{path}: none of its first {MAX_LINES_ABOVE_HEADER} lines is a header with the columns "
        f"{', '.join(columns)}, separated by commas, semicolons, tabs or bars"
    )
