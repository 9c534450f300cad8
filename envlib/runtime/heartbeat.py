"""Measures whether this process makes progress, so that a stalled process can be restarted.

A background thread samples the Python stack of each watched thread. A thread makes progress if its stack has
changed since the last sample, if it has called `beat`, or if the process has read from storage. So a long
step, a compilation or a slow load needs no instrumentation, while a thread that is stuck in a kernel, a
collective or a lock stands still. A thread inside `idle` waits for another process, and is never stalled.

The samples are written to a `StatusFile` that the launcher reads. If they stop, the whole process is frozen.
"""

import asyncio
import contextlib
import faulthandler
import logging
import os
import resource
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

log = logging.getLogger("distaff")

STATUS_VARIABLE = "DISTAFF_STATUS_FD"
SAMPLE_SECONDS = 0.2
CRASHED = 70
"""The exit status after a failure that a restart may mend, as opposed to one that the user must fix."""


class Sample(NamedTuple):
    """One observation of a process."""

    number: int = 0
    idle: bool = False
    """Whether every watched thread is waiting for another process."""
    still_seconds: float = 0.0
    """The longest time for which a watched thread that is not idle has made no progress."""


class StatusFile:
    """An open file that a process shares with its launcher. It can still be read after the process dies."""

    _SAMPLE, _GAVE_UP_AT, _NOTE_AT = struct.Struct("q?d"), 32, 64

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def write_sample(self, sample: Sample) -> None:
        self._write(self._SAMPLE.pack(*sample), 0)

    def read_sample(self) -> Sample:
        size = self._SAMPLE.size
        return Sample(*self._SAMPLE.unpack(os.pread(self.descriptor, size, 0).ljust(size, b"\0")))

    def mark_gave_up(self) -> None:
        """Record that the process exits only because another process did not respond in time."""
        self._write(b"\1", self._GAVE_UP_AT)

    def gave_up(self) -> bool:
        return os.pread(self.descriptor, 1, self._GAVE_UP_AT) == b"\1"

    def write_note(self, note: str) -> None:
        """Replace the note: one line that the launcher passes on to this process's successor."""
        self._write(note.encode() + b"\n", self._NOTE_AT)

    def read_note(self) -> str:
        size = os.fstat(self.descriptor).st_size
        return os.pread(self.descriptor, size, self._NOTE_AT).partition(b"\n")[0].decode()

    def _write(self, content: bytes, offset: int) -> None:
        with contextlib.suppress(OSError):  # a full disk is reported by the writes that matter more
            os.pwrite(self.descriptor, content, offset)


@dataclass
class _Watch:
    """The state of one watched thread."""

    by_stack: bool = True
    idle_depth: int = 0
    beats: int = 0
    position: object = None
    still_samples: int = 0


_watches: dict[int, _Watch] = {}


@contextlib.contextmanager
def watched(by_stack: bool = True) -> Iterator[None]:
    """Require progress of the calling thread during the block. Without `by_stack`, only `beat` counts."""
    _watches[threading.get_ident()] = _Watch(by_stack)
    try:
        yield
    finally:
        _watches.pop(threading.get_ident(), None)


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """Mark a wait for work, for a watched thread, or for another process. It may take any length of time."""
    watch = _watches.get(threading.get_ident()) or _Watch()
    watch.idle_depth += 1
    try:
        yield
    finally:
        watch.idle_depth -= 1
        watch.beats += 1


def beat() -> None:
    """Report progress of the calling thread."""
    if watch := _watches.get(threading.get_ident()):
        watch.beats += 1


def beat_on_event_loop() -> None:
    """Call `beat` for as long as the running event loop turns. Its stack is the same whenever it sleeps."""
    beat()
    asyncio.get_running_loop().call_later(SAMPLE_SECONDS, beat_on_event_loop)


def take_sample(number: int) -> Sample:
    """Observe the watched threads. Time is counted in samples, so a suspended machine adds none."""
    frames, reads = sys._current_frames(), _blocks_read()  # noqa: SLF001
    busy = []
    for thread, watch in list(_watches.items()):
        position: object = watch.beats
        if watch.by_stack and thread in frames:
            stack = [(id(frame.f_code), frame.f_lasti) for frame, _ in traceback.walk_stack(frames[thread])]
            position = watch.beats, reads, stack
        still = position == watch.position and not watch.idle_depth
        watch.position, watch.still_samples = position, watch.still_samples + 1 if still else 0
        if not watch.idle_depth:
            busy.append(watch.still_samples)
    frames.clear()  # or this frame and the dict would form a cycle, which keeps other frames' tensors alive
    return Sample(number, not busy, max(busy, default=0) * SAMPLE_SECONDS)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


@contextlib.contextmanager
def sampling(report: Callable[[Sample], None]) -> Iterator[None]:
    """Watch the calling thread during the block, and pass each sample to `report` on a background thread."""
    done = threading.Event()

    def run() -> None:
        number = 0
        while not done.is_set():
            report(take_sample(number := number + 1))
            time.sleep(SAMPLE_SECONDS)

    with watched():
        threading.Thread(target=run, name="heartbeat", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def inherited_status_file() -> StatusFile | None:
    """Take the status file that the launcher passed, if any. This process's own children do not get it."""
    if (descriptor := os.environ.pop(STATUS_VARIABLE, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return StatusFile(int(descriptor))


def exit_when_stalled(stall_timeout: float) -> contextlib.AbstractContextManager[None]:
    """Watch a process that has no launcher. If it stalls, log its stacks and exit with `CRASHED`."""

    def check(sample: Sample) -> None:
        if sample.still_seconds > stall_timeout:
            log.error("no progress for %g s (stall_timeout), so this process exits", stall_timeout)
            faulthandler.dump_traceback()
            os._exit(CRASHED)

    return sampling(check)
