"""Graceful shutdown: a stop signal interrupts a wait at once, but lets a step or a checkpoint finish."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from envlib.runtime import heartbeat

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stopped(BaseException):
    """Raised inside `waiting` once the process has received SIGTERM or SIGINT."""

    def __init__(self, signum: int) -> None:
        self.exit_status = 128 + signum


class _State:
    received: int | None = None
    waiting: bool = False


_state = _State()


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Defer stop signals until the code is inside `waiting`. A second Ctrl-C interrupts immediately."""

    def on_signal(signum: int, frame: object) -> None:
        if _state.received == signum == signal.SIGINT:
            raise KeyboardInterrupt
        _state.received = signum
        if _state.waiting:
            raise Stopped(signum)

    signals = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signum: signal.signal(signum, on_signal) for signum in signals}
    try:
        yield
    finally:
        _state.received = None
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


@contextmanager
def waiting() -> Iterator[None]:
    """Mark a wait for another process. Stopping is safe there, as no optimizer update is under way."""
    try:
        _state.waiting = True
        if _state.received is not None:
            raise Stopped(_state.received)
        with heartbeat.idle():
            yield
    finally:
        _state.waiting = False
