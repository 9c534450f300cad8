"""Fuzz Distaff's parsers with the properties in this folder, as in `make fuzz ARGS="flags --seconds 60"`."""

import argparse
import faulthandler
import importlib
import multiprocessing
import random
import resource
import signal
import sys
import time
from pathlib import Path

import psutil

TARGETS = sorted(path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("test_*.py"))
TARGETS.remove("command")
HANG_SECONDS = 10
"""The processor time that one input may take. By the clock, it may take twenty times as long."""
MEMORY_BYTES = 1 << 30
"""How much the address space of a target's process may grow, on Linux."""
INPUT_BYTES = 1 << 20
PROCESSES = multiprocessing.get_context("fork")


def fuzz(module, seconds, seed, count, current):
    """Share the time equally among a module's properties. The parent reads `count` and `current`."""
    tests = vars(importlib.import_module(module))
    spent = {name: 0.0 for name, test in tests.items() if name.startswith("test_") and hasattr(test, "fuzz")}
    inputs, seeds = dict.fromkeys(spent, 0), random.Random(seed)
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    faulthandler.enable()
    for number in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(number, chain=True)  # prints the stack and ends the process, even in C code

    def watch(value):
        current.value = f"{name}: {value!a}"[: INPUT_BYTES - 1].encode()
        count.value += 1
        inputs[name] += 1
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, 20 * HANG_SECONDS)

    while sum(spent.values()) < seconds or not all(inputs.values()):
        name, began = min(spent, key=spent.get), time.process_time()
        tests[name].fuzz(seeds.getrandbits(64), watch)
        spent[name] += time.process_time() - began
    for name, number in inputs.items():
        print(f"  {number:>11,} inputs in {spent[name]:4.0f} s  {name}", flush=True)


def passes(module, seconds, seed):
    """Fuzz a module in a process of its own, so that the input is known even after a hang or a crash."""
    count, current = PROCESSES.RawValue("q"), PROCESSES.RawArray("c", INPUT_BYTES)
    process = PROCESSES.Process(target=fuzz, args=(module, seconds, seed, count, current), daemon=True)
    print(f"{module}, seed {seed}", flush=True)
    process.start()
    process.join()
    if process.exitcode == 0:
        print(f"  passed {count.value:,} inputs", flush=True)
    else:
        verb = "HUNG" if -process.exitcode in (signal.SIGPROF, signal.SIGALRM) else "FAILED"
        print(f"  {verb} at input {count.value:,}, in {current.value.decode()}", flush=True)
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600, help="processor time for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="default: a fresh one")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target '{min(unknown)}'. The targets are: {', '.join(TARGETS)}")
    results = [passes(f"tests.fuzz.test_{name}", args.seconds, args.seed) for name in args.targets or TARGETS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
