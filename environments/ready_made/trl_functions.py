"""Calling a reward function as TRL's `GRPOTrainer` does: once for a batch, with a list for each column."""

import asyncio
import copy
import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from envlib import DistaffError, import_function, run_in_process

PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrainerState:
    """What a reward function can read of the trainer. `global_step` is the number of finished steps."""

    global_step: int


class RewardFunction:
    """The function that `FILE.py:name` or `module:name` names."""

    def __init__(self, spec: str, modules: dict[str, ModuleType]) -> None:
        self.spec, self.name = spec, spec.rpartition(":")[2]
        self._function = import_function(spec, "env.reward", modules)
        declared = inspect.signature(self._function).parameters.values()
        self._takes_any = any(entry.kind is entry.VAR_KEYWORD for entry in declared)
        named = [entry for entry in declared if entry.kind not in (entry.VAR_KEYWORD, entry.VAR_POSITIONAL)]
        self.parameters = {entry.name: entry.default is entry.empty for entry in named}
        """Whether each named parameter is required."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_in_worker, (self.spec,)  # so that importing does not count towards the timeout

    def check_columns(self, columns: Collection[str], source: str) -> None:
        """Raise a `DistaffError` if the function has a required parameter that nothing would fill."""
        available = self._arguments(dict.fromkeys([*columns, *PROVIDED]))
        for name, is_required in self.parameters.items():
            if is_required and name not in available:
                raise DistaffError(
                    f"the reward function {self.name} takes '{name}', but {source} has no such column. It "
                    f"can take: {', '.join([*PROVIDED, *columns]):.400}"
                )

    async def score(
        self, values: dict[str, Any], timeout: float | None
    ) -> tuple[list[float | None], dict[str, float]]:
        """Return a reward or `None` for each completion, and the metrics that the function has logged.

        Without a `timeout`, the function runs in the main thread, as in TRL, so that it may use signals.
        """
        if timeout:
            return await run_in_process(_score_in_worker, self, values, timeout=timeout)
        metrics: dict[str, float] = {}
        loggers = {"log_metric": metrics.__setitem__, "log_extra": lambda column, values: None}
        result = self._function(**self._arguments(copy.deepcopy(values) | loggers))
        result = await result if inspect.isawaitable(result) else result
        count = len(values["completions"])
        if not hasattr(result, "__iter__") or isinstance(result, str | dict):
            raise DistaffError(f"{self.name} must return a list of rewards, but returned {result!r:.60}")
        rewards = [self._reward(value) for value in result]
        if len(rewards) != count:
            raise DistaffError(f"{self.name} returned {len(rewards)} rewards for {count} completions")
        return rewards, metrics

    def _arguments(self, values: dict[str, Any]) -> dict[str, Any]:
        """Match the values to the parameters, ignoring letter case as every reader of data does."""
        by_folded_name = {name.lower().replace(" ", "_"): value for name, value in values.items()}
        named = {
            name: values[name] if name in values else by_folded_name[name.lower()]
            for name in self.parameters
            if name in values or name.lower() in by_folded_name
        }
        return values | named if self._takes_any else named

    def _reward(self, value: Any) -> float | None:
        if value is not None and not hasattr(value, "__float__"):
            raise DistaffError(f"{self.name} returned {value!r:.60} as a reward")
        return None if value is None or math.isnan(value) else float(value)


_worker_modules: dict[str, ModuleType] = {}


def _import_in_worker(spec: str) -> RewardFunction:
    return RewardFunction(spec, _worker_modules)


def _score_in_worker(function: RewardFunction, values: dict[str, Any]) -> Any:
    return asyncio.run(function.score(values, None))
