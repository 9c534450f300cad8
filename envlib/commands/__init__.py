"""The commands that an environment's file offers on its command line."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Command:
    """A subcommand of an environment's command line. Pass it to `run_cli` to add it to the standard ones.

    For example:

        async def count(runner: EnvRunner, split: str) -> None:
            await runner.env.setup()
            print(len(runner.env.cached_tasks(split)))

        run_cli(Sums, count=Command(count, "print the number of tasks", {"split": {"default": "train"}}))
    """

    run: Callable[..., Coroutine[Any, Any, None]]
    """An async function that receives the `EnvRunner`, and each option as a keyword argument."""
    summary: str
    """One line for `--help`."""
    options: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """For each flag, its name without the leading dashes, and the arguments for argparse's `add_argument`.

    `run` receives the option `max-rows` as `max_rows`.
    """
