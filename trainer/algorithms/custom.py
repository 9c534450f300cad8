"""The user's own loss and advantage functions: importing them, and checking what they return."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.user_code.sources import import_function
from trainer.algorithms.advantages import AdvantageFn, AdvantageInputs
from trainer.algorithms.losses import LossFn, LossInputs, LossOutputs


def custom_loss(path: str) -> LossFn:
    """Import `trainer.loss`. The result raises a `DistaffError` unless it gets a loss for each token."""
    return partial(_call_loss, f"trainer.loss ({path})", import_function(path, "trainer.loss"))


def custom_advantage(path: str) -> AdvantageFn:
    """Import `trainer.advantage`. The result raises a `DistaffError` unless the advantages fit the group."""
    return partial(_call_advantage, f"trainer.advantage ({path})", import_function(path, "trainer.advantage"))


def try_out(name: str, call: Callable[[], object]) -> None:
    """Call a user's function on made-up inputs, and report any exception as a `DistaffError`."""
    try:
        call()
    except DistaffError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise DistaffError(
            f"{name} fails on a trial input: {type(error).__name__}: {first_line(error)}"
        ) from None


def _call_loss(name: str, function: Callable[[LossInputs], Any], inputs: LossInputs) -> LossOutputs:
    result = function(inputs)
    loss = result.loss if isinstance(result, LossOutputs) else result
    if not isinstance(loss, Tensor) or loss.shape != inputs.logprobs.shape:
        actual = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise DistaffError(
            f"{name} must return one loss for each trained token, a tensor of the shape "
            f"{list(inputs.logprobs.shape)}, but returned {actual}. The trainer aggregates the tokens"
        )
    if inputs.logprobs.requires_grad and not loss.requires_grad:
        raise DistaffError(f"{name} returned a loss that has no gradient. It must depend on inputs.logprobs")
    return result if isinstance(result, LossOutputs) else LossOutputs(loss, torch.zeros_like(loss).bool())


def _call_advantage(
    name: str, function: Callable[[AdvantageInputs], Any], group: AdvantageInputs
) -> list[Tensor]:
    result, lengths = function(group), group.lengths.tolist()
    try:
        values = [torch.as_tensor(value, dtype=torch.float64).detach() for value in result]
    except (TypeError, ValueError, RuntimeError):
        values = []
    fits = (value.shape in ((), (length,)) for value, length in zip(values, lengths, strict=True))
    if len(values) != len(lengths) or not all(fits):
        raise DistaffError(
            f"{name} must return {len(lengths)} advantages, one for each episode, or for each episode an "
            f"array with one for each of its {lengths} trained tokens. It returned {result!r:.80}"
        )
    if not all(value.isfinite().all() for value in values):
        raise DistaffError(f"{name} returned NaN or infinity for the rewards {group.rewards.tolist()}")
    return values
