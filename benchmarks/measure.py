"""Run a command, then print its wall time and the peak resident memory of all its processes together."""

import contextlib
import sys
import time

import psutil

POLL_SECONDS = 0.2


def main(command: list[str]) -> int:
    began, peak, process = time.monotonic(), 0, psutil.Popen(command)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process ended between the listing and the reading
            peak = max(
                peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
            )
        time.sleep(POLL_SECONDS)
    print(f"{time.monotonic() - began:.0f} s, peak {peak / 2**30:.2f} GiB")
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else f"usage: {sys.argv[0]} COMMAND...")
