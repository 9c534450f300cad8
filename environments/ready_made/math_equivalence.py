"""Comparing answers with math-verify. A worker process imports this file before its time limit begins."""

import re
from typing import Any

import math_verify


def equivalent(text: str, golds: list[str]) -> bool:
    """Whether the answer in a text equals one of the gold answers mathematically."""
    targets = [_parse(gold if re.search(r"(?<!\\)\$.*\$|\\[(\[]", gold) else f"${gold}$") for gold in golds]
    if not all(targets):
        raise ValueError(f"math-verify cannot read the gold answer {golds[targets.index([])]!r:.80}")
    answer = _parse(text)
    # The library's own time limits would turn a timeout into a wrong answer, so the worker's limit applies.
    return any(math_verify.verify(target, answer, timeout_seconds=None) for target in targets)


def _parse(text: str) -> Any:
    return math_verify.parse(text, parsing_timeout=None)
