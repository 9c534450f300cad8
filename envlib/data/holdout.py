"""Held-out splits that depend on the tasks' text alone: not on the machine, the seed or the row order."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

Task = TypeVar("Task")


def fingerprint(text: str) -> bytes:
    return hashlib.sha256(" ".join(text.lower().split()).encode(errors="replace")).digest()


def hold_out(
    tasks: Sequence[Task], share: float, key: Callable[[Task], str]
) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. Those with one key stay on one side, and `share` counts keys."""
    marked = [(fingerprint(key(task)), task) for task in tasks]
    distinct = sorted({mark for mark, _ in marked})
    held = set(distinct[: math.ceil(round(share * len(distinct), 9))])
    ordered = sorted((pair for pair in marked if pair[0] in held), key=lambda pair: pair[0])
    return [task for mark, task in marked if mark not in held], [task for _, task in ordered]
