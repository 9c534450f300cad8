"""Time limits on an author's code, whether it hangs in an `await`, in a thread, or by blocking the loop."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

TICK_SECONDS = 0.25
MAX_BLOCKING_SECONDS = 500
"""The most seconds for which an episode may block the event loop.

This is less than the default `wait_timeout`, after which a trainer would consider the environment dead.
"""


class _Blocked(BaseException):
    """Raised inside blocking code. It is not an `Exception`, so that a grader cannot make it a reward."""


@dataclass(eq=False)
class _Attempt:
    """One block of code that runs under `time_limit`."""

    seconds: float
    limit: asyncio.Timeout
    blocked_for: float = 0.0
    """The seconds for which this code has blocked the event loop since the last heartbeat."""
    interrupted: bool = False


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class _Watchdog:
    """Interrupts code that blocks the event loop.

    A heartbeat runs on the loop. When it stops, a signal is sent, and the handler runs inside the code that
    is blocking. A thread sends one signal. A CPU-time timer sends another, because a regular expression holds
    the GIL and lets no thread run.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.attempts: set[_Attempt] = set()
        self._heartbeat_at = self._checked_at = time.monotonic()
        self._done = threading.Event()
        # SIGALRM is left for graders, which often use it for their own timeouts.
        signals = signal.SIGURG, signal.SIGVTALRM
        self._previous_handlers = {number: signal.signal(number, self._on_signal) for number in signals}
        signal.siginterrupt(signal.SIGVTALRM, False)  # any thread may receive it, so restart system calls
        self._heartbeat(loop)
        threading.Thread(target=self._watch, args=[threading.get_ident()], daemon=True).start()

    def close(self) -> None:
        self._done.set()
        self._next_heartbeat.cancel()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _heartbeat(self, loop: asyncio.AbstractEventLoop) -> None:
        self._heartbeat_at = self._checked_at = time.monotonic()
        for attempt in self.attempts:
            attempt.blocked_for = 0.0
        signal.setitimer(signal.ITIMER_VIRTUAL, 4 * TICK_SECONDS, TICK_SECONDS)
        self._next_heartbeat = loop.call_later(TICK_SECONDS, self._heartbeat, loop)

    def _stalled(self) -> bool:
        return time.monotonic() - self._heartbeat_at > 2 * TICK_SECONDS

    def _watch(self, thread: int) -> None:
        while not self._done.wait(TICK_SECONDS):
            if self._stalled():
                signal.pthread_kill(thread, signal.SIGURG)

    def _on_signal(self, number: int, frame: object) -> None:
        elapsed, self._checked_at = time.monotonic() - self._checked_at, time.monotonic()
        if (culprit := _attempt.get()) is None or culprit not in self.attempts or not self._stalled():
            return
        for other in self.attempts - {culprit}:  # the others could not run, so extend their deadlines
            if not other.limit.expired() and (when := other.limit.when()) is not None:
                other.limit.reschedule(when + elapsed)
        culprit.blocked_for += elapsed
        if culprit.blocked_for > min(culprit.seconds, MAX_BLOCKING_SECONDS):
            culprit.interrupted = True
            raise _Blocked


_watchdogs: WeakKeyDictionary[asyncio.AbstractEventLoop, _Watchdog] = WeakKeyDictionary()


@contextlib.asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    """Raise `TimeoutError` after `seconds`, even if the block catches the interruption. 0 means no limit."""
    if seconds <= 0:
        yield
        return
    attempt = _Attempt(seconds, asyncio.timeout(seconds))
    try:
        async with attempt.limit:
            with _watched(attempt):
                yield
    except BaseException as error:
        stopped = attempt.interrupted or (attempt.limit.expired() and isinstance(error, Exception))
        if not stopped:
            raise
    if attempt.interrupted:
        raise TimeoutError(
            f"the code blocked the event loop for {min(seconds, MAX_BLOCKING_SECONDS):g} s. "
            "Put slow code in `await asyncio.to_thread(...)`, so that other episodes can run meanwhile"
        )
    if attempt.limit.expired():
        raise TimeoutError(f"not done after env.worker_timeout, {seconds:g} s")


@contextlib.contextmanager
def _watched(attempt: _Attempt) -> Iterator[None]:
    """Register an attempt with the watchdog. This works only in the main thread, which handles signals.

    Every command runs its event loop in the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    if loop not in _watchdogs:
        _watchdogs[loop] = _Watchdog(loop)
    watchdog, token = _watchdogs[loop], _attempt.set(attempt)
    watchdog.attempts.add(attempt)
    try:
        yield
    finally:
        watchdog.attempts.remove(attempt)
        _attempt.reset(token)
        if not watchdog.attempts:
            _watchdogs.pop(loop).close()


class ThreadPerCall(ThreadPoolExecutor):
    """An executor for `asyncio.to_thread` that starts a daemon thread for each call.

    In a pool, a few calls that hang would starve the others, and would keep the process from exiting.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(fn(*args, **kwargs))
                except StopIteration as error:  # asyncio cannot pass this on, so the caller would hang
                    failure = RuntimeError("a function in a thread raised StopIteration")
                    failure.__cause__ = error
                    result.set_exception(failure)
                except BaseException as error:
                    result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return result
