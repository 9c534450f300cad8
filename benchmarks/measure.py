"""Run a command, then print its wall time and the peak resident memory of all its processes together."""

import contextlib
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measured:
    status: int
    seconds: float
    peak_gib: float


def measure(command: list[Any], **options: Any) -> Measured:
    began, peak, process = time.monotonic(), 0, psutil.Popen(list(map(str, command)), **options)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process ended between the listing and the reading
            peak = max(
                peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
            )
        time.sleep(POLL_SECONDS)
    return Measured(process.returncode, time.monotonic() - began, peak / 2**30)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(f"usage: {sys.argv[0]} COMMAND...")
    result = measure(sys.argv[1:])
    print(f"{result.seconds:.0f} s, peak {result.peak_gib:.2f} GiB")
    sys.exit(result.status)
