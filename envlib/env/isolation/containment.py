"""Running an author's code so that nothing it raises can end the command or the event loop."""

import asyncio
import dis
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from envlib.runtime.errors import Unreachable

T = TypeVar("T")

_contained = ContextVar("contained", default=False)
_wrapped: WeakKeyDictionary[asyncio.Task[Any], CodeType | None] = WeakKeyDictionary()
"""The code of the coroutine that each wrapped task was created for."""


class ContainedError(Exception):
    """Stands for its `__cause__`, which is not an `Exception`: `SystemExit`, for example."""


class _TaskExit(BaseException):
    """Carries its `__cause__` out of a task, where asyncio would stop the event loop for it.

    Like its cause, it is not an `Exception`, so that a grader does not make it a reward by accident.
    """


async def contain(work: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `work()`. Whatever it raises leaves this function as an `Exception`.

    Only a cancellation of the caller and a real Ctrl-C pass through. The work runs in a task of its own, so
    that a cancellation from inside it can be told from one of the caller.
    """
    loop, caller = asyncio.get_running_loop(), asyncio.current_task()
    assert caller is not None
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))
    cancellations, failures = caller.cancelling(), list[BaseException]()

    async def run() -> Any:
        _contained.set(True)
        try:
            return await work()
        except BaseException as error:
            if _is_from_signal(error):
                raise
            failures.append(error)

    try:
        result = await asyncio.Task(run())
    except asyncio.CancelledError as error:
        failures.append(error)
    if caller.cancelling() > cancellations:
        raise asyncio.CancelledError  # even if the work has swallowed it
    if not failures:
        return result
    causes = root_causes(failures[0])
    failure = next((cause for cause in causes if isinstance(cause, Unreachable)), failures[0])
    if isinstance(failure, Exception):
        raise failure
    raise ContainedError(f"the environment's code raised {type(causes[0]).__name__}") from failure


def root_causes(error: BaseException) -> list[BaseException]:
    """Return the exceptions that were really raised, without groups and this module's wrappers."""
    if isinstance(error, BaseExceptionGroup):
        return [cause for member in error.exceptions for cause in root_causes(member)]
    if isinstance(error, ContainedError | _TaskExit) and error.__cause__ is not None:
        return root_causes(error.__cause__)
    return [error]


def code_of(task: asyncio.Task[Any]) -> CodeType | None:
    """Return the code of the function that a task was created for, and not of this module's wrapper."""
    return _wrapped.get(task) or getattr(task.get_coro(), "cr_code", None)


def _is_from_signal(error: BaseException) -> bool:
    """Whether an error is the `KeyboardInterrupt` of a signal, and not of a `raise` in ordinary code.

    Python's own handler raises it at whichever instruction was running. A handler that is written in Python,
    as asyncio's is, has the interrupted frame as an argument.
    """
    if not isinstance(error, KeyboardInterrupt) or error.__traceback__ is None:
        return False
    innermost = error.__traceback__
    while innermost.tb_next:
        innermost = innermost.tb_next
    frame = innermost.tb_frame
    if dis.opname[frame.f_code.co_code[innermost.tb_lasti]] != "RAISE_VARARGS":
        return True
    return any(isinstance(value, FrameType) for value in frame.f_locals.values())


class _TaskFactory:
    """Keeps `SystemExit` and `KeyboardInterrupt` inside the tasks that contained code creates."""

    def __init__(self, previous: Any) -> None:
        self._create = previous or (lambda loop, work, **options: asyncio.Task(work, loop=loop, **options))

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if not (_contained.get() and asyncio.iscoroutine(coroutine)):
            return self._create(loop, coroutine, **options)
        task = self._create(loop, _without_exit(coroutine), **options)
        # A task that is cancelled before it starts would leave the coroutine "never awaited".
        task.add_done_callback(lambda _: coroutine.close())
        _wrapped[task] = getattr(coroutine, "cr_code", None)
        return task


async def _without_exit(coroutine: Any) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        if _is_from_signal(error):
            raise
        raise _TaskExit from error
