"""The types and grading helpers that the six tasks share."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from envlib import Spooled


@dataclass(frozen=True)
class Grade:
    """A grader's verdict on one completion."""

    reward: float
    metrics: dict[str, float]
    well_formed: bool
    """Whether the answer has the task's format. Empty tags count as extracted, but not as well formed."""

    @classmethod
    def of(cls, correct: bool, partial: float, extracted: bool, well_formed: bool) -> Self:
        """Build the grade of an all-or-nothing task. Partial credit is a metric, and earns no reward."""
        metrics = {
            "accuracy": float(correct),
            "partial_accuracy": 1.0 if correct else partial,
            "extraction_rate": float(extracted),
        }
        return cls(float(correct), metrics, well_formed or correct)


@dataclass(frozen=True)
class Gold:
    """What a task's module extracts from one row, or generates."""

    values: dict[str, object]
    """The values of the prompt's placeholders."""
    split_key: str
    """Rows with the same key leak each other's answers, so they stay in the same split."""
    reference: str
    """A completion that earns a reward of 1."""
    grade: Callable[[str], Grade]
    id: str | int | None = None


@dataclass(frozen=True)
class Problem:
    """One task of the environment: a `Gold` whose prompt has been filled in."""

    id: str | int
    split_key: str
    prompt: str | Spooled
    reference: str
    grade: Callable[[str], Grade]

    def read_prompt(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt.read()


def tag_body(text: str, tag: str) -> str | None:
    """Return the text between the first opening and first closing tag. It is empty if they are reversed."""
    start, end = text.find(f"<{tag}>"), text.find(f"</{tag}>")
    return None if min(start, end) < 0 else text[start + len(tag) + 2 : end].strip()


def leading_share(lines: Iterable[str], gold: Sequence[str]) -> float:
    """Return the number of correct lines before the first wrong one, as a share of the gold lines."""
    return sum(takewhile(bool, map(operator.eq, lines, gold))) / len(gold)


def trace_share(lines: Iterable[str], gold: Sequence[str], agrees: Callable[[str, str], bool]) -> float:
    """Return LongProc's partial credit for a search trace.

    That is the index of the first wrong line, or else of the last line compared, as a share of the gold
    lines.
    """
    index = 0
    for index, (line, expected) in enumerate(zip(lines, gold, strict=False)):  # noqa: B007
        if not agrees(line, expected):
            break
    return index / len(gold)


def branch(depth: int, text: str) -> str:
    """Format one line of a search trace."""
    return f"{' ' * depth}|- {text}" if depth else text
