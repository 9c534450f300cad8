"""Finds a task that kills or freezes the environment's process, and sets it aside.

The process keeps a `CrashRecord` of its running tasks where the launcher can read it. After a crash, the
launcher adds a strike to each of those tasks, and hands the record to the restarted process. One crash
changes nothing, as it may have any cause. A task that was running in two crashes then runs alone, and if the
process dies once more, that task is set aside.
"""

import asyncio
import contextlib
import hashlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

from envlib.env.evaluation import task_id
from envlib.runtime.errors import DistaffError
from envlib.runtime.heartbeat import StatusFile

STRIKES_TO_ISOLATE = 2

_guarded: ContextVar[bool] = ContextVar("guarded", default=False)


class SetAside(DistaffError):
    """Raised instead of running a task that is known to kill the process. It counts as an episode's error."""


class CrashRecord(BaseModel):
    """What is known about the tasks that may kill a process. Tasks are identified by `task_label`."""

    running: list[str] = []
    strikes: dict[str, int] = {}
    """For each task, the number of crashes that it was running in since it last finished."""
    set_aside: list[str] = []
    set_aside_in_a_row: int = 0
    """How many tasks have been set aside since a task last finished."""

    def repeats_a_crash(self) -> bool:
        """Whether one of the running tasks was also running in an earlier crash."""
        return any(task in self.strikes for task in self.running)

    def add_crash(self) -> str | None:
        """Account for the death of the process. Return the task that this sets aside, if any."""
        running, self.running = self.running, []
        if len(running) == 1 and self.strikes.get(running[0], 0) >= STRIKES_TO_ISOLATE:
            self.set_aside.append(running[0])
            self.strikes, self.set_aside_in_a_row = {}, self.set_aside_in_a_row + 1
            return running[0]
        self.strikes |= {task: self.strikes.get(task, 0) + 1 for task in running}
        return None


def task_label(task: Any, split: str, index: int | None) -> str:
    """Name a task in a way that a restarted process repeats. `index` is its place in the split, if known."""
    identifier = task_id(task, -1)
    named = "" if identifier == -1 else f" (id {identifier!a:.200})"
    if index is not None:
        return f"{split} task {index}{named}"
    if named:
        return f"the {split} task{named}"
    text = ascii(task)
    return f"the {split} task {text:.80} (digest {hashlib.sha256(text.encode()).hexdigest():.8})"


class CrashGuard:
    """Keeps the `CrashRecord` of this process up to date, and runs each suspect task alone.

    Only the `max_suspects` oldest tasks are recorded, because any later ones are still waiting for a slot.
    """

    def __init__(self, status: StatusFile, max_suspects: int) -> None:
        self._status, self._max_suspects = status, max_suspects
        self._record = CrashRecord.model_validate_json(status.read_note() or "{}")
        self._running: Counter[str] = Counter()
        self._entrance, self._drained = asyncio.Lock(), asyncio.Event()
        self._drained.set()

    @contextlib.asynccontextmanager
    async def running(self, label: str) -> AsyncIterator[None]:
        """Run one task in the block, or raise `SetAside`. Work inside another task belongs to that task."""
        if _guarded.get():
            yield
            return
        async with contextlib.AsyncExitStack() as stack:
            if label in self._record.set_aside:
                raise SetAside(f"{label} is not run, because it kills the environment's process")
            await stack.enter_async_context(self._entrance)
            if self._record.strikes.get(label, 0) >= STRIKES_TO_ISOLATE:
                await self._drained.wait()  # the suspect also keeps the lock, so no other task starts
            else:
                await stack.aclose()
            stack.callback(_guarded.reset, _guarded.set(True))
            self._count(label, 1)
            stack.callback(self._count, label, -1)
            try:
                yield
            except Exception:
                self._acquit(label)
                raise
            self._acquit(label)

    def _acquit(self, label: str) -> None:
        self._record.strikes.pop(label, None)
        self._record.set_aside_in_a_row = 0

    def _count(self, label: str, change: int) -> None:
        self._running[label] += change
        if not self._running[label]:
            del self._running[label]
        if self._running:
            self._drained.clear()
        else:
            self._drained.set()
        self._record.running = list(itertools.islice(self._running, self._max_suspects))
        self._status.write_note(self._record.model_dump_json())
