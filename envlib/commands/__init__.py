"""The commands of an environment's file."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Command:
    run: Callable[..., Coroutine[Any, Any, None]]
    """Gets the `Driver`, and each option by name."""
    summary: str
    options: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Each flag's name, and its arguments for argparse."""
