"""Run a command, then print its wall time and the peak memory of all its processes together."""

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
    resident_gib: float
    proportional_gib: float
    """The same, with pages that several processes share counted once."""


def measure(command: list[Any], **options: Any) -> Measured:
    began, process = time.monotonic(), psutil.Popen(list(map(str, command)), **options)
    peak = proportional = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process ended between the listing and the reading
            family = [process, *process.children(recursive=True)]
            if (resident := sum(one.memory_info().rss for one in family)) > peak:
                peak = resident
                if psutil.LINUX:  # slow to read, so only at a new peak
                    resident = sum(one.memory_full_info().pss for one in family)
                proportional = max(proportional, resident)
        time.sleep(POLL_SECONDS)
    return Measured(process.returncode, time.monotonic() - began, peak / 2**30, proportional / 2**30)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(f"usage: {sys.argv[0]} COMMAND...")
    result = measure(sys.argv[1:])
    memory = f"{result.resident_gib:.2f} GiB resident, {result.proportional_gib:.2f} proportional"
    print(f"{result.seconds:.0f} s, peak {memory}")
    sys.exit(result.status)
