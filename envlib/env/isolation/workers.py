"""`run_in_process`: runs a grader in a worker process, with a time limit."""

import asyncio
import atexit
import io
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Pipe
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import cloudpickle

from envlib.env.isolation import worker_main
from envlib.env.timeouts import ThreadPerCall
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.user_code.pickled import SOURCES

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MAX_WORKERS = min(_CORES, 32)

_idle: list["_Worker"] = []
_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_threads = ThreadPerCall()


async def run_in_process(function: Callable[..., T], /, *args: Any, timeout: float) -> T:
    """Run `function(*args)` in a worker process, and return its result.

    Use it for a grader that may hang in C code, crash, or run a model's program. A failure raises an
    exception, so it costs one episode and never becomes a reward by itself.

        def equivalent(answer, gold):
            return sympy.simplify(f"({answer}) - ({gold})") == 0

        correct = await run_in_process(equivalent, completion.text, task["gold"], timeout=10)

    There is at most one worker for each core, and further calls wait. Workers are reused. Each imports the
    function's file once, and does not see what `setup` has done. What the function prints is discarded. A
    worker and its descendants are killed after a timeout, a cancellation or the end of this process. A worker
    is not a sandbox: it has your files and your network.

    Args:
        function: A function at the top level of a file, or a `functools.partial` of one.
        *args: Its arguments. They and the result must be picklable.
        timeout: The most seconds that the function may run. Waiting for a worker and importing do not count.

    Raises:
        TimeoutError: If the function takes too long.
        ChildProcessError: If the worker dies or exits, or if its exception cannot be sent back. Any other
            exception of the function is raised as it is.
    """
    if worker_main.IMPORTING_VARIABLE in os.environ:
        raise DistaffError('a worker imports this file. Put its main code under `if __name__ == "__main__":`')
    if not 0 < timeout < math.inf:
        raise DistaffError(f"the timeout of run_in_process must be seconds above 0, but is {timeout}")
    loop, call = asyncio.get_running_loop(), _Call(function, args)
    async with _slots.setdefault(loop, asyncio.Semaphore(MAX_WORKERS)):
        worker = _take_worker()
        try:
            # A thread keeps the time, so that an event loop that is blocked causes no false timeout.
            succeeded, pickled, trace = await loop.run_in_executor(_threads, worker.run, call, timeout)
        except (EOFError, ConnectionError):
            status = worker.kill()
            how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
            raise ChildProcessError(f"the worker process {how} while it ran {call.name}") from None
        except BaseException:
            worker.kill()
            raise
        _idle.append(worker)
    if succeeded:
        return _ResultUnpickler(io.BytesIO(pickled)).load()
    raise _rebuild_error(call.name, pickled, trace)


class _Call(pickle.Pickler):
    """A pickled call. `files` has the paths of the modules that it refers to, by name."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.files: dict[str, str] = {}
        self.pickled = io.BytesIO()
        super().__init__(self.pickled)
        try:
            if SOURCES:  # the environment came from a notebook, so its functions have no file
                cloudpickle.dump((function, args), self.pickled)
            else:
                self.dump((function, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise DistaffError(
                f"run_in_process cannot send {self.name} and its arguments to a worker: {first_line(error)}. "
                "Define the function at the top level of a file, and pass it plain data"
            ) from None

    def reducer_override(self, obj: Any) -> Any:
        module = sys.modules.get(obj.__module__) if isinstance(obj, type | FunctionType) else None
        if path := getattr(module, "__file__", None):
            self.files[obj.__module__] = path
        return NotImplemented


class _ResultUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        return super().find_class("__main__" if module.endswith(worker_main.MAIN_ALIAS) else module, name)


class _Worker:
    """One worker process. It is started afresh, because a fork of a process with threads can deadlock."""

    def __init__(self) -> None:
        self._connection, channel = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # closes when this process ends, however it ends
        with channel, lifeline:
            descriptors = [channel.fileno(), lifeline.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-P", worker_main.__file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def run(self, call: _Call, timeout: float) -> tuple[bool, bytes, str]:
        """Send a call and wait for its outcome, as `worker_main` describes them."""
        self._connection.send((sys.path, call.files, sys.modules["__main__"].__package__))
        self._connection.send_bytes(call.pickled.getvalue())
        if (failure := self._connection.recv()) is not None:
            raise DistaffError(
                f"a worker process could not import {call.name} and its arguments. Importing their files "
                f'must only define things, with the rest under `if __name__ == "__main__":`\n{failure[2]}'
            )
        if not self._connection.poll(timeout):
            raise TimeoutError(f"{call.name} was not done after {timeout:g} s, so its process was killed")
        return self._connection.recv()

    def kill(self) -> int:
        """Kill the worker and its descendants, and return the worker's exit status."""
        worker_main.kill_tree(self.process.pid)
        return self.process.wait()


def _take_worker() -> _Worker:
    while _idle:
        if (worker := _idle.pop()).process.poll() is None:
            return worker
        worker.kill()
    return _Worker()


def _rebuild_error(name: str, pickled: bytes, trace: str) -> Exception:
    try:
        error = _ResultUnpickler(io.BytesIO(pickled)).load()
    except Exception:  # many exception classes cannot be rebuilt from their `args`
        error = None
    if not isinstance(error, Exception):
        error = ChildProcessError(f"{name} raised {trace.strip().splitlines()[-1]}")
    error.add_note(f"In the worker process:\n{trace.rstrip()}")
    return error


@atexit.register
def _kill_idle_workers() -> None:
    while _idle:
        _idle.pop().kill()
