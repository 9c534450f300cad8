"""Held-out splits in which a task's side depends only on its text, and not on the other tasks or the seed."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from envlib.runtime.errors import DistaffError
from envlib.types.split_rule import RULE_VARIABLE, SplitRule

log = logging.getLogger("distaff")

Task = TypeVar("Task")

# These are not context variables, because `setup` may split its tasks in another thread.
_choosers: list[Callable[[], SplitRule | None]] = []
_rules_used: set[SplitRule] = set()


def fingerprint(text: str) -> bytes:
    """Return a SHA-256 digest of a text that ignores case and differences in whitespace."""
    return hashlib.sha256(" ".join(text.lower().split()).encode(errors="replace")).digest()


def hold_out(
    tasks: Sequence[Task], share: float, key: Callable[[Task], str]
) -> tuple[list[Task], list[Task]]:
    """Split tasks into a training set and a held-out set, deterministically.

        training, held_out = hold_out(questions, 0.1, lambda question: question.text)

    A task stays on its side when other tasks are added or removed. The exception is a run, a predictions
    file or a dump from Distaff's first release, which keeps the split that it began with.

    Args:
        tasks: All of the tasks.
        share: The probability that a key is held out. With few tasks, the actual share may be far from it,
            and a warning says so if a side is empty.
        key: Returns the text that identifies a task. Tasks whose keys have the same `fingerprint` stay in the
            same set, so a duplicate cannot leak into the held-out set.

    Returns:
        The training tasks in their original order, and the held-out tasks in order of their fingerprints.
    """
    hashed = [(fingerprint(key(task)), task) for task in tasks]
    distinct = sorted({digest for digest, _ in hashed})
    _rules_used.add(rule := current_rule())
    if rule == "ranked":
        log.info("the held-out split is the first release's, in which a task's side depends on the others")
        held = set(distinct[: math.ceil(round(share * len(distinct), 9))])
    else:
        held = {digest for digest in distinct if int.from_bytes(digest[:8]) < share * 2**64}
    if distinct and 0 < share < 1 and len(held) in (0, len(distinct)):
        outcome, fix = ("none is left for training", "lower") if held else ("none is held out", "raise")
        message = "of %d distinct tasks, %s at a held-out share of %g. Add tasks, or %s the share"
        log.warning(message, len(distinct), outcome, share, fix)
    ordered = sorted((pair for pair in hashed if pair[0] in held), key=lambda pair: pair[0])
    return [task for digest, task in hashed if digest not in held], [task for _, task in ordered]


def current_rule() -> SplitRule:
    """Return the rule that `hold_out` follows: that of the environment variable, or else of `splitting`."""
    match os.environ.get(RULE_VARIABLE, ""):
        case "ranked":
            return "ranked"
        case "threshold":
            return "threshold"
        case "":
            return next((rule for choose in _choosers if (rule := choose())), "threshold")
        case other:
            raise DistaffError(f"{RULE_VARIABLE} must be `ranked` or `threshold`, but is '{other}'")


@contextmanager
def splitting(choose: Callable[[], SplitRule | None], overrides: bool = False) -> Iterator[None]:
    """Let `choose` pick the rule inside the block. An outer block's choice wins, unless `overrides` is set.

    `choose` is called only when tasks are split, so it may wait for a server without delaying the report of
    a bad data file.
    """
    _choosers.insert(0 if overrides else len(_choosers), choose)
    try:
        yield
    finally:
        _choosers.remove(choose)


def take_rule_used() -> SplitRule | None:
    """Return the rule that `hold_out` has followed since the last call, or `None` if it was not called."""
    rule = max(_rules_used, default=None)
    _rules_used.clear()
    return rule
