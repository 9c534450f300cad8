"""`run_in_process`, with real worker processes."""

import asyncio
import contextlib
import importlib.util
import os
import sys
import threading
import time

import psutil
import pytest

from envlib import DistaffError, run_in_process
from envlib.env.isolation import workers
from tests.support import started, wait_until

GRADERS = """
import ctypes, dataclasses, os, pathlib, subprocess, sys

@dataclasses.dataclass
class Verdict:
    value: int

class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first)

def double(verdict):
    return Verdict(2 * verdict.value), "torch" in sys.modules

def picky():
    raise Picky("the text", 2)

def hang(path):
    children = [subprocess.Popen(["sleep", "99"], start_new_session=new) for new in (False, True)]
    pathlib.Path(path).write_text(f"{os.getpid()} {children[0].pid} {children[1].pid} ready")
    ctypes.PyDLL(None).sleep(99)  # holds the GIL

if __name__ == "__main__":
    import asyncio, envlib

    async def main():
        print((await envlib.run_in_process(double, Verdict(2), timeout=99))[0] == Verdict(4), flush=True)
        await envlib.run_in_process(hang, sys.argv[1], timeout=99)

    asyncio.run(main())
"""


@pytest.fixture
def graders(tmp_path, monkeypatch):
    """A module that is loaded by its path under another name, as `distaff run` loads an environment."""
    (tmp_path / "graders.py").write_text(GRADERS)
    spec = importlib.util.spec_from_file_location("distaff_env_graders", tmp_path / "graders.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def hanging(path):
    return path.exists() and path.read_text().endswith("ready")


def all_gone(path):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(alive(int(pid)) for pid in path.read_text().split()[:3]), 30)


async def test_a_result_or_an_exception_comes_back_from_a_reused_worker(graders):
    pid = await run_in_process(os.getpid, timeout=60)
    assert await run_in_process(graders.double, graders.Verdict(2), timeout=60) == (graders.Verdict(4), False)
    with pytest.raises(ValueError, match="invalid literal"):
        await run_in_process(int, "x", timeout=60)
    with pytest.raises(ChildProcessError, match="Picky: the text"):
        await run_in_process(graders.picky, timeout=60)
    assert await run_in_process(os.getpid, timeout=60) == pid != os.getpid()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; os._exit(0)", "exited with status 0"),
        ("import os; os.kill(os.getpid(), 9)", "died"),
        ("import os, time; os._exit(3) if os.fork() else time.sleep(99)", "exited with status 3"),
        ("exit()", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    ],
)
async def test_a_worker_that_ends_is_an_error_and_the_next_call_works(code, message):
    with pytest.raises(ChildProcessError, match=message):
        await run_in_process(exec, code, {}, timeout=60)
    assert await run_in_process(abs, -1, timeout=60) == 1


async def test_a_timeout_kills_the_worker_and_its_descendants(graders, tmp_path):
    with pytest.raises(TimeoutError, match="hang was not done"):
        await run_in_process(graders.hang, path := tmp_path / "pids", timeout=2)
    assert all_gone(path)


async def test_a_cancellation_kills_them_too(graders, tmp_path):
    job = asyncio.create_task(run_in_process(graders.hang, path := tmp_path / "pids", timeout=99))
    await asyncio.to_thread(wait_until, lambda: hanging(path))
    job.cancel()
    await asyncio.wait([job])
    assert job.cancelled() and all_gone(path)


def test_a_scripts_function_runs_and_its_workers_end_with_it(graders, tmp_path):
    with started(sys.executable, graders.__file__, path := tmp_path / "pids") as script:
        assert script.stdout.readline() == "True\n"
        wait_until(lambda: hanging(path))
    assert all_gone(path)


async def test_calls_wait_for_a_worker_and_the_wait_does_not_count(monkeypatch):
    monkeypatch.setattr(workers, "MAX_WORKERS", 1)
    pids = [run_in_process(os.getpid, timeout=1) for _ in range(5)]
    assert len(set((await asyncio.gather(run_in_process(time.sleep, 1.2, timeout=60), *pids))[1:])) == 1


async def test_what_cannot_be_sent_or_imported_is_explained(graders, tmp_path):
    for call in [(lambda: 1,), (id, threading.Lock())]:
        with pytest.raises(DistaffError, match="top level of a file"):
            await run_in_process(*call, timeout=60)
    workers._kill_idle_workers()
    (tmp_path / "graders.py").write_text("raise SystemExit('the main code ran')")
    with pytest.raises(DistaffError, match=r"(?s)could not import picky.*the main code ran"):
        await run_in_process(graders.picky, timeout=60)
