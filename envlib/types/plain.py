"""Converting the values that an author's code reports into plain numbers, text and JSON."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from envlib.runtime.warn_once import warn_once

MAX_MAGNITUDE = 1e30
"""The bound on rewards and metrics. A group with a larger number is refused as a whole."""


def plain_number(value: Any) -> float | None:
    """Return a real number as a float, or `None` for anything else, including text such as "1.0".

    A NumPy array or a torch tensor counts as a number if it has one element.
    """
    if hasattr(type(value), "tolist"):
        value = value.tolist()  # unlike `item`, this does not turn a masked value into 0
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
    try:
        return float(value) if hasattr(value, "__float__") else None
    except (TypeError, ValueError, OverflowError):
        return None


def plain_reward(value: Any) -> float:
    """Return a reward as a float. Raise a `ValueError` if it is not a finite number."""
    reward = plain_number(value)
    if reward is None or not abs(reward) < MAX_MAGNITUDE:
        raise ValueError(f"an episode's reward must be a finite number below 1e30, but is {value!r:.60}")
    return reward


def plain_metrics(metrics: Mapping[Any, Any]) -> dict[str, float]:
    """Return the metrics that have a value, as floats.

    `None` and NaN mean that there is no value. Anything else that is not a finite number is also left out,
    with one warning for each name.
    """
    numbers = {}
    for key, value in metrics.items():
        name, number = plain_text(key), math.nan if value is None else plain_number(value)
        if number is None or abs(number) >= MAX_MAGNITUDE:
            warn_once(f"the metric {name!r} is left out wherever it is not a finite number below 1e30")
        elif not math.isnan(number):
            numbers[name] = number
    return numbers


def plain_text(value: object) -> str:
    r"""Return a value as text that UTF-8 can encode. A lone surrogate becomes an escape, such as `\ud83d`."""
    text = str.__str__(value) if isinstance(value, str) else str(value)  # a string enum gives its value
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain_json(value: Any) -> Any:
    """Return a copy of a value that any JSON writer accepts. An object without a JSON form becomes text."""
    if isinstance(value, str):
        return plain_text(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {plain_text(key): plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_json(item) for item in value]
    if hasattr(type(value), "tolist") and not isinstance(listed := value.tolist(), type(value)):
        return plain_json(listed)
    try:
        return plain_json(to_jsonable_python(value, fallback=plain_text))
    except ValueError:  # such as bytes that are not UTF-8
        return plain_text(value)
