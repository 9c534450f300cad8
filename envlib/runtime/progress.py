"""Progress bars, on stderr so that a command's results can be piped."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from envlib.runtime.terminal import printable

SECONDS_BETWEEN_LINES = 30


class _LineWriter(io.StringIO):
    """Prints each update of a bar on its own line, so that no other output is joined to it in a log."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr)
        return len(text)


@contextmanager
def progress_bar(
    title: str, unit: str, total: int | None = None, done: int = 0, logged: bool = True
) -> Iterator[Any]:
    """Show a tqdm progress bar on stderr. Outside a terminal, it prints a line about every 30 seconds.

        with progress_bar("build", "questions", len(questions)) as progress:
            for question in questions:
                progress.update()

    Args:
        title: The text in front of the bar.
        unit: What is being counted, in the plural.
        total: The final count, if it is known.
        done: The count to start from, when work is resumed.
        logged: If false, nothing is printed outside a terminal.
    """
    title, unit = printable(title), printable(unit)
    options: dict[str, Any] = {"desc": title, "unit": f" {unit}", "total": total, "initial": done}
    if sys.stderr.isatty():
        if not all(os.get_terminal_size(sys.stderr.fileno())):  # tqdm draws nothing if the size is zero
            options |= {"ncols": 80, "nrows": 24}
        with logging_redirect_tqdm([logging.getLogger("distaff")]), tqdm(**options) as bar:
            yield bar
    else:
        options |= dict.fromkeys(("mininterval", "maxinterval"), SECONDS_BETWEEN_LINES)
        with tqdm(file=_LineWriter(), disable=not logged, **options) as bar:
            yield bar
