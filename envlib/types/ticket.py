"""A ticket is a task's number in the run. It determines which task is drawn, and the sampling seeds."""

import itertools
import random
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache


@dataclass(frozen=True)
class Ticket:
    """The context in which one task is sampled. `current_ticket.get()` returns it inside any hook."""

    seed: str = "0"
    """The seed of the run and the environment."""
    number: int = 0
    """The task's number in the run, counted from 0 in each environment."""
    version: int | None = None
    """The latest published weight version when the task began, or `None` if there is no trainer."""
    training: bool = True
    """False during evaluation."""
    calls: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the task's calls that bypass `Policy`, so that each gets its own seed."""
    temperatures: list[float] = field(default_factory=list)
    """The temperatures of the training calls among them, for a sequence that matches no recorded call."""

    @property
    def routing_key(self) -> str:
        """The key that picks the task's server, so that its episodes and turns share one prefix cache."""
        return f"{self.seed}/{self.number}"


current_ticket: ContextVar[Ticket] = ContextVar("current_ticket", default=Ticket())  # noqa: B039
"""The `Ticket` of the task that is being sampled.

Atropos's hooks take no such argument, so the ticket reaches them through their asyncio task's context.
"""


def task_index(seed: str, number: int, count: int) -> int:
    """Return the index of a ticket's task among `count` tasks. Each epoch is a new seeded permutation."""
    epoch, position = divmod(number, count)
    return _permutation(f"{seed}/epoch {epoch}", count)[position]


@lru_cache(maxsize=4)
def _permutation(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
