"""A lock on a device's memory, between the processes of one `distaff run`.

A starting vLLM measures the free memory of its GPU. It refuses to start if too little is free, and it counts
whatever another process allocates meanwhile against its own share. So a starting server holds this lock
exclusively, and the trainer and local reward models hold it shared while they may allocate.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from envlib.runtime import heartbeat

FOLDER_VARIABLE = "DISTAFF_MEMORY_LOCKS"
"""The launcher sets this variable to the folder of the lock files. Without it, the lock does nothing."""


def device_name(kind: str, index: int | None) -> str:
    """Return the name by which every process refers to a device in a `MemoryLock`, such as `cuda:0`.

    Args:
        kind: The `type` of a `torch.device`.
        index: Its `index`, where `None` means 0.
    """
    return "cpu" if kind == "cpu" else f"{kind}:{index or 0}"


class MemoryLock:
    """A readers-writer lock on the memory of devices. It is released when its process ends.

    An environment that runs its own model on a GPU holds the lock in shared mode while it may allocate, so
    that a starting inference server measures the free memory correctly.

        with MemoryLock(["cuda:0"]).shared():
            scores = reward_model(**inputs)

    Each device has a queue file and a lock file. Every process locks the queue file first, and a server keeps
    it while it waits, so that overlapping shared holders cannot starve the server. Devices are always locked
    in the same order, which rules out a deadlock.

    Args:
        devices: Names from `device_name`, such as `cpu` or `cuda:0`.
    """

    def __init__(self, devices: Iterable[str]) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        self._paths = [
            (Path(folder, f".{name}.queue"), Path(folder, f".{name}.lock"))
            for name in sorted({device.replace(":", "") for device in devices})
            if folder
        ]
        self._held: list[int] = []

    @heartbeat.idle()
    def acquire(self, exclusive: bool = False) -> None:
        """Block until every device is locked."""
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        for queue, memory in self._paths:
            self._held.append(_locked(queue, mode))
            self._held.append(_locked(memory, mode))
            if not exclusive:
                _unlock(self._held.pop(-2))

    def release(self) -> None:
        while self._held:
            _unlock(self._held.pop())

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold the lock in shared mode for the duration of a block."""
        try:
            self.acquire()
            yield
        finally:
            self.release()

    def is_wanted(self) -> bool:
        """Whether a server holds one of the devices, or waits for it."""
        try:
            for queue, _ in self._paths:
                _unlock(_locked(queue, fcntl.LOCK_SH | fcntl.LOCK_NB))
        except BlockingIOError:
            return True
        return False


def _locked(path: Path, mode: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
    except BaseException:  # includes a stop signal, which interrupts the wait
        os.close(descriptor)
        raise
    return descriptor


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough, as a forked child has a copy
    os.close(descriptor)
