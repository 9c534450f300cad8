"""The `process` and `evaluate` commands, which need an inference server and nothing else."""

import asyncio
import itertools
import json
import logging
from collections import Counter
from pathlib import Path
from typing import TextIO

from envlib.driver import Driver
from envlib.errors import DistaffError
from envlib.group import ScoredDataGroup
from envlib.page import MAX_GROUPS, write_page

log = logging.getLogger("distaff")

MAX_FAILURES_IN_A_ROW = 32


async def process(driver: Driver) -> None:
    """Write `total_steps` scored groups as JSONL, in the order of their tasks, and a page to read them."""
    config = driver.env.config
    await driver.start()
    path, file = _create(Path(config.data_path_to_save_groups or f"runs/{driver.name}.jsonl").expanduser())
    shown: list[ScoredDataGroup] = []
    causes: Counter[str] = Counter()
    written = flat = tried = failures = 0
    with file:
        while written < config.total_steps:
            count = min(config.total_steps - written, max(1, config.max_episodes // config.group_size))
            for group in await asyncio.gather(*(driver.group(tried + index) for index in range(count))):
                causes.update(error.partition(":")[0] for error in group.errors)
                failures = 0 if group.tokens else failures + 1
                if failures >= MAX_FAILURES_IN_A_ROW:
                    last = group.errors[-1] if group.errors else "an empty group"
                    raise DistaffError(f"{failures} tasks in a row gave no episode. The last: {last}")
                if group.tokens:
                    print(group.model_dump_json(), file=file, flush=True)
                    written, flat = written + 1, flat + (not group.has_signal())
                    shown += [group] if written <= MAX_GROUPS else []
            tried += count
            log.info("%d of %d groups written", written, config.total_steps)
    page = path.with_suffix(".page.html" if path.suffix == ".html" else ".html")
    write_page(page, driver.name, shown, written, driver.env.tokenizer)
    print(f"Wrote {written} groups to {path}; {page} shows them. {flat} have rewards that are all equal.")
    if causes:
        listed = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        print(f"Skipped {tried - written} tasks. Episodes that failed: {listed}.")


async def evaluate(driver: Driver) -> None:
    await driver.start(training=False)
    metrics = await driver.evaluation()
    if not metrics:
        raise DistaffError(f"{driver.name} has no held-out tasks: see `tasks('eval')` and env.eval_tasks")
    print(json.dumps(metrics))


def _create(wanted: Path) -> tuple[Path, TextIO]:
    """An earlier dump is kept, and the new one gets a number."""
    if wanted.is_dir():
        raise DistaffError(f"env.data_path_to_save_groups must name a file, but {wanted} is a folder")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbered = (wanted.with_stem(f"{wanted.stem}_{number}") for number in itertools.count(1))
    free = (
        path for path in itertools.chain([wanted], numbered) if not path.exists() or not path.stat().st_size
    )
    path = next(free)
    return path, path.open("a", encoding="utf-8")
