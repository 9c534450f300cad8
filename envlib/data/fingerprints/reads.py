"""Observing which rows and files an environment reads while it loads its tasks."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envlib.data.fingerprints.digests import row_bytes
from envlib.data.record import Record

_recording: list["Reads"] = []  # not a context variable, because `setup` may read in other threads


class Reads:
    """What the process has read inside `recording`.

    Attributes:
        rows: The digest of each source that `read_rows` read to its end.
        opened: The absolute paths that Python code opened for reading.
        written: The absolute paths that Python code opened for writing.
    """

    def __init__(self) -> None:
        self.rows: dict[str, str] = {}
        self.opened: set[str] = set()
        self.written: set[str] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)


def observed(source: str, records: Iterable[Record]) -> Iterator[Record]:
    """Yield the records of a source, and give their digest to any `Reads` that is recording."""
    if not (listeners := list(_recording)):
        yield from records
        return
    digest = hashlib.sha256()
    for record in records:
        digest.update(row_bytes(record.fields))
        yield record
    for reads in listeners:
        reads.rows[source] = digest.hexdigest()[:16]


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # an audit hook cannot be removed, so there is only ever one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _recording and event == "open" and not isinstance(arguments[0], int):
        path, writes = (
            str(Path(os.fsdecode(arguments[0])).absolute()),
            arguments[2] & (os.O_WRONLY | os.O_RDWR),
        )
        for reads in _recording:
            (reads.written if writes else reads.opened).add(path)
