"""Starts and stops the child processes of a run, and reads their logs. No other process is signalled."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil

from envlib.config import RunConfig
from envlib.runtime.errors import WARNING, DistaffError
from envlib.runtime.heartbeat import CRASHED as CRASHED
from envlib.runtime.heartbeat import STATUS_VARIABLE, StatusFile
from envlib.runtime.memory_lock import FOLDER_VARIABLE
from trainer.weight_sync import shared_memory

GRACE_SECONDS = 5
STACK_SECONDS = 2
"""How long an aborted process gets to write its stacks."""
KILL_SECONDS = 300
"""How long a killed process gets to exit. Freeing a large model's memory can take a while."""
POLL_SECONDS = 0.02
TAIL_LINES = 12
TAIL_BYTES = 8192
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def encode_startup_payload(config: RunConfig, run_dir: Path | str, **trainer_settings: object) -> str:
    """Return the line of JSON that each child reads from its standard input when it starts."""
    return json.dumps({"config": config.model_dump(mode="json"), "run_dir": str(run_dir), **trainer_settings})


@dataclass(eq=False)
class Child:
    """A process that the supervisor started. `name` is what messages call it."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path
    log_start: int
    """The byte offset of this process's output in the log, which earlier processes may have written to."""
    status: StatusFile = field(default_factory=lambda: _new_status_file())
    started_at: float = field(default_factory=time.monotonic)
    stall: str | None = None
    """What happened to the process, if it was aborted for making no progress."""

    @property
    def reported_user_error(self) -> bool:
        """Whether the child exited with an error that the user must fix, which a restart would repeat."""
        return self.process.returncode == 1

    def exit_error(self) -> DistaffError:
        """Return an error that says how the child exited and quotes the end of its log."""
        if self.stall:
            return DistaffError(f"{self.name} {self.stall}. The stacks of its threads are in {self.log}")
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
        lines = [line for line in lines if not line.startswith("Extension modules: ")][-TAIL_LINES:]
        code = self.process.returncode
        outcome = f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        if code == -signal.SIGKILL:
            outcome += ", which usually means that the system ran out of memory"
        tail = "".join(f"\n  | {line}" for line in lines) or " (none)"
        return DistaffError(f"{self.name} {outcome}. The last lines of {self.log}:{tail}")


class Supervisor:
    """A context manager that starts child processes and stops all of them on exit.

    Inside the context, SIGINT, SIGTERM and SIGHUP raise `KeyboardInterrupt`.
    """

    def __init__(self, log_dir: Path, startup_payload: str) -> None:
        self.children: list[Child] = []
        self._log_dir, self._startup_payload = log_dir, startup_payload
        self._log_offsets: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._log_dir.mkdir(exist_ok=True)
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
        self._handlers = {signum: signal.getsignal(signum) for signum in STOP_SIGNALS if on_main_thread}
        for signum, handler in self._handlers.items():
            if not (signum == signal.SIGHUP and handler == signal.SIG_IGN):  # as under nohup
                signal.signal(signum, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        for signum in self._handlers:
            signal.signal(signum, signal.SIG_IGN)  # a second Ctrl-C must not interrupt the clean-up
        _signal_groups(self.children, signal.SIGTERM)
        _signal_groups(self.children, signal.SIGCONT)  # a stopped child could not clean up
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_has_processes, self.children)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        try:
            _kill(self.children)
        finally:
            for signum, handler in self._handlers.items():
                signal.signal(signum, handler)

    def start(self, name: str, *role: str, note: str = "") -> Child:
        """Start a child. `role` is its arguments to `entrypoints`, and also names its log file.

        The child finds `note` in its status file.
        """
        log, status = self._log_dir / f"{'-'.join(role)}.log", _new_status_file()
        status.write_note(note)
        variables = {FOLDER_VARIABLE: str(self._log_dir.resolve()), STATUS_VARIABLE: str(status.descriptor)}
        with log.open("ab") as output:
            log_start = output.tell()
            # -P stops a server.py or trainer/ in the working directory from shadowing Distaff's packages.
            process = subprocess.Popen(
                [sys.executable, "-Pu", "-Xfaulthandler", "-m", "distaff.launcher.entrypoints", *role],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                # In a session of its own, a stopped child would not be woken when the launcher dies.
                process_group=0,
                pass_fds=[status.descriptor],
                env=os.environ | variables,
            )
        self.children.append(Child(name, process, log, log_start, status))
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # the child has already died; its exit status shows that
            process.stdin.write(self._startup_payload.encode() + b"\n")
            process.stdin.flush()
        return self.children[-1]

    def stop(self, child: Child) -> None:
        """Kill one child and its descendants immediately."""
        _kill([child])
        self.children.remove(child)
        self._log_offsets.pop(child.name, None)

    def abort(self, children: Sequence[Child], stalls: Mapping[Child, str]) -> None:
        """End children and their descendants, after each has written its threads' stacks to its log.

        `stalls` says what happened to the children that are at fault.
        """
        for child in children:
            child.stall = stalls.get(child)
        # Those that are not at fault are held still, or they would exit by themselves and write no stacks.
        _signal_groups(list(children), signal.SIGSTOP)
        for child in children:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(child.process.pid)
                # The leader goes last, as the kernel hangs up on a stopped group that loses its leader.
                for process in [*reversed(leader.children(recursive=True)), leader]:
                    _abort(process)
        _signal_groups(list(children), signal.SIGKILL)
        for child in children:
            _wait_for_exit(child)

    def stop_gracefully(self, child: Child, seconds: float) -> None:
        """Send SIGTERM and wait up to `seconds` for the child to exit. A stop signal ends the wait."""
        child.process.terminate()
        _signal_groups(self.children, signal.SIGCONT)  # saving may need a child that has been stopped
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            child.process.wait(seconds)

    def new_warnings(self) -> list[str]:
        """Return the warnings that the children have logged since the last call."""
        warnings = []
        for child in self.children:
            start = self._log_offsets.get(child.name, child.log_start)
            with child.log.open("rb") as file:
                file.seek(start)
                complete, newline, _ = file.read().rpartition(b"\n")
            self._log_offsets[child.name] = start + len(complete + newline)
            lines = complete.decode(errors="replace").splitlines()
            warnings += [f"{child.name}: {line.partition(WARNING)[2]}" for line in lines if _is_warning(line)]
        return warnings


def _is_warning(line: str) -> bool:
    """Match only Distaff's warnings, which start with the time. vLLM's log lines also say WARNING."""
    return re.search(rf"\d\d:\d\d:\d\d{WARNING}", line) is not None


def _has_processes(child: Child) -> bool:
    """Return whether the child or any of its descendants is still running.

    A descendant can outlive the child, as vLLM does while it frees its shared memory.
    """
    if child.process.poll() is None:
        return True
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.process.pid, 0)
        return True
    return False


def _kill(children: list[Child]) -> None:
    """Kill the children and their descendants, and wait for the children to exit."""
    _signal_groups(children, signal.SIGKILL)
    for child in children:
        _wait_for_exit(child)
        with contextlib.suppress(BrokenPipeError):
            child.process.communicate()
        os.close(child.status.descriptor)
    shared_memory.remove_leftovers()  # in case the trainer was killed during a weight update


def _wait_for_exit(child: Child) -> None:
    try:
        child.process.wait(KILL_SECONDS)
    except subprocess.TimeoutExpired:
        raise DistaffError(
            f"{child.name} (process {child.process.pid}) does not exit after SIGKILL, so it is stuck in a "
            "driver or a file system. Reboot the machine or use another. The same command resumes the run"
        ) from None


def _abort(process: psutil.Process) -> None:
    """Send SIGABRT, on which Python's fault handler writes all stacks even if the interpreter is stuck."""
    with contextlib.suppress(psutil.Error):
        if hasattr(process, "rlimit"):
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))  # a core dump would be as large as the model
        process.send_signal(signal.SIGABRT)
        process.resume()
        deadline = time.monotonic() + STACK_SECONDS
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _new_status_file() -> StatusFile:
    with tempfile.TemporaryFile() as file:
        return StatusFile(os.dup(file.fileno()))


def _signal_groups(children: list[Child], signum: signal.Signals) -> None:
    for child in children:
        # Each child leads its own process group, which includes its descendants.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signum)
