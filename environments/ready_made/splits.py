"""Training and held-out tasks, for environments whose tasks come as a list or as seeds."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from envlib import BaseEnvConfig, Split, fingerprint, hold_out

log = logging.getLogger("distaff")

Task = TypeVar("Task")
FIRST_HELD_OUT_SEED = 10**9


def split_tasks(
    tasks: Sequence[Task], held_out: Sequence[Task] | None, share: float, key: Callable[[Task], str]
) -> dict[Split, list[Task]]:
    """Return both splits, which share no key. If the data has no `held_out` tasks, a `share` is held out."""
    if held_out is None:
        training, held_out = hold_out(tasks, share, key)
    else:
        known = {fingerprint(key(task)) for task in held_out}
        training = [task for task in tasks if fingerprint(key(task)) not in known]
        if removed := len(tasks) - len(training):
            log.warning("%d training tasks are left out, because they are also held-out tasks", removed)
    return {"train": training, "eval": list(held_out)}


def seeds(split: Split, size: int, config: BaseEnvConfig) -> range:
    """Return the seeds of a split. `size` is the number of training seeds."""
    if split == "train":
        return range(size)
    return range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + config.eval_tasks)
