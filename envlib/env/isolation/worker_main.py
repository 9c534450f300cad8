"""The program of a worker process of `run_in_process`.

It is run by its path and imports nothing of Distaff, so that it starts quickly. For each call, it receives
the parent's import paths and then the pickled call. It sends an empty message once the call is loaded, and
then the outcome: whether the call succeeded, the pickled result or exception, and any traceback.
"""

import contextlib
import importlib.util
import io
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import psutil

MAIN_ALIAS = "__worker_main__"
"""The name under which a worker imports the parent's script, so that its `__main__` block does not run."""
IMPORTING_VARIABLE = "DISTAFF_WORKER_IS_IMPORTING"


def kill_tree(leader: int) -> None:
    """Kill a worker, its process group, and those of its descendants that have left the group."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


class _CallUnpickler(pickle.Unpickler):
    """Also finds the modules that the parent has loaded by their paths. `files` has the paths by name."""

    def __init__(self, call: bytes, files: dict[str, str], main_package: str | None) -> None:
        super().__init__(io.BytesIO(call))
        self._files, self._main = files, f"{main_package}.{MAIN_ALIAS}" if main_package else MAIN_ALIAS

    def find_class(self, module: str, name: str, /) -> Any:
        path, module = self._files.get(module), self._main if module == "__main__" else module
        if path and module not in sys.modules and not _is_importable(module):
            spec = importlib.util.spec_from_file_location(module, path)
            assert spec and spec.loader
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
        return super().find_class(module, name)


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its package is missing too
        return False


def _failure(error: BaseException) -> tuple[bool, bytes, str]:
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    return False, pickled, "".join(traceback.format_exception(error))


def _serve(connection: Connection) -> None:
    while True:
        sys.path[:], files, main_package = connection.recv()
        call = connection.recv_bytes()
        os.environ[IMPORTING_VARIABLE] = "1"
        try:
            function, args = _CallUnpickler(call, files, main_package).load()
        except BaseException as error:
            connection.send(_failure(error))
            return  # a module may be half imported
        del os.environ[IMPORTING_VARIABLE]
        connection.send(None)
        try:
            outcome = True, pickle.dumps(function(*args)), ""
        except BaseException as error:
            outcome = _failure(error)
        connection.send(outcome)


def _main(channel: int, lifeline: int) -> None:
    connection, worker = Connection(channel), os.getpid()
    # If a descendant held the connection open, the parent would not notice that the worker has died.
    os.set_inheritable(channel, False)
    os.register_at_fork(after_in_child=connection.close)
    if os.fork() == 0:  # a thread could not watch the parent while C code holds the GIL
        os.read(lifeline, 1)
        kill_tree(worker)
        os._exit(0)
    os.close(lifeline)
    _serve(connection)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
