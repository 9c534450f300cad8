"""Progress bars, on stderr so that a command's results can be piped."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

SECONDS_BETWEEN_LOGGED_BARS = 30


@contextmanager
def bar(label: str, unit: str, total: int | None = None, done: int = 0, logged: bool = True) -> Iterator[Any]:
    """Off a terminal it is drawn seldom, or without `logged` never."""
    live = sys.stderr.isatty()
    with (
        logging_redirect_tqdm([logging.getLogger("distaff")]),
        tqdm(
            desc=label,
            unit=f" {unit}",
            total=total,
            initial=done,
            mininterval=0.1 if live else SECONDS_BETWEEN_LOGGED_BARS,
            maxinterval=SECONDS_BETWEEN_LOGGED_BARS,
            disable=not (live or logged),
        ) as shown,
    ):
        yield shown
