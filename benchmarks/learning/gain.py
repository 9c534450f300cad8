"""Print the mean difference between two evaluations of the same tasks, with its standard error.

Each file is from a run's `held_out` or `evaluations` folder. The differences are paired by task.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev


def by_task(spec: str) -> dict[tuple[int, str], float]:
    """Return the mean of each task's samples, for `FILE` or `FILE:METRIC`. Failed episodes have no value."""
    path, _, metric = spec.partition(".jsonl:")
    values = defaultdict(list)
    with Path(f"{path}.jsonl" if metric else path).open(encoding="utf-8") as file:
        for entry in map(json.loads, file):
            if "place" in entry and "reward" in entry:
                value = entry["metrics"][metric] if metric else entry["reward"]
                values[entry["place"], str(entry["id"])].append(value)
    return {task: fmean(samples) for task, samples in values.items()}


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / len(values) ** 0.5


def with_error(values: list[float]) -> str:
    return "{:.3f} ± {:.3f}".format(*mean_and_error(values))


def compare(before_spec: str, after_spec: str) -> str:
    before, after = by_task(before_spec), by_task(after_spec)
    if before.keys() != after.keys():
        raise SystemExit(f"{len(before.keys() ^ after.keys())} tasks are scored in only one of the files")
    gains = [after[task] - before[task] for task in before]
    columns = {"before": list(before.values()), "after": list(after.values()), "gain": gains}
    return f"{len(gains)} tasks: " + ", ".join(f"{name} {with_error(own)}" for name, own in columns.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("before", "after"):
        parser.add_argument(name, metavar=name.upper(), help="FILE for its reward, or FILE:METRIC")
    args = parser.parse_args()
    print(compare(args.before, args.after))
