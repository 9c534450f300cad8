"""Stopping the other members of a group when one has failed. `asyncio.gather` leaves them running."""

import asyncio
import traceback
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

from envlib.env.isolation.containment import code_of

T = TypeVar("T")

CLEANUP_SECONDS = 10
"""How long to wait for cancelled members to clean up. The limit is for one that ignores its cancellation."""

_failed_functions: ContextVar[set[CodeType] | None] = ContextVar("failed_functions", default=None)


async def gather_or_cancel(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but if one call fails, the others are cancelled before its error is raised."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if not task.done()]:
            for task in running:
                if not task.cancelling():  # a second cancellation would interrupt its cleanup
                    task.cancel()
            await asyncio.wait(running, timeout=CLEANUP_SECONDS)


@contextmanager
def stopping_siblings() -> Iterator[None]:
    """If the block fails, end the members that a hook started itself, at their next `stop_if_orphaned`.

    A member is a task that was started in the block, and that runs a function through which the error
    passed. Any other task may be a background worker that later items need, so it is left running.
    """
    functions: set[CodeType] = set()
    token = _failed_functions.set(functions)
    try:
        yield
    except BaseException as error:
        functions.update(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        raise
    finally:
        _failed_functions.reset(token)


def stop_if_orphaned() -> None:
    """Cancel the current task if it is a member of a group that has failed."""
    functions = _failed_functions.get()
    if functions and (task := asyncio.current_task()) and code_of(task) in functions:
        raise asyncio.CancelledError
