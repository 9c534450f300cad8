"""Lets a backend compute the recurrent layers of a stock model, as an attention backend computes attention.

A stock layer carries its state from each token of a row to the next, which is wrong for packed sequences. If
the model is called with `recurrent_backend=...`, the backend decides which state each token continues from.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from modellib.architectures.recurrences import RECURRENCES, Recurrence

StateKey = tuple[int, int]
"""Names one state of a model: the number of its layer, and the number of the recurrence within that layer."""
FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
"""A kernel for a whole Mamba-2 layer in training mode. If it returns `None`, the layer uses the functions."""


class RecurrentBackend(Protocol):
    """Computes the recurrences of one forward pass, and knows which sequence each packed token belongs to."""

    def run(self, key: StateKey, recurrence: Recurrence) -> Tensor:
        """Return the output for `recurrence.inputs`, as [1, packed tokens, ...]."""


class OneSequence:
    """The backend for a row that holds a single whole sequence."""

    def run(self, key: StateKey, recurrence: Recurrence) -> Tensor:
        return recurrence.scan(recurrence.inputs, None)[0]


# Some layers do not pass their keyword arguments on, so the backend reaches the functions through this.
_running: ContextVar[tuple[RecurrentBackend, Iterator[StateKey]] | None] = ContextVar("layer", default=None)


def decoder_layers(model: Any) -> list[Any]:
    """Return the layers that transformers marks as checkpointable, which are the decoder layers."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def has_recurrent_layers(model: Any) -> bool:
    """Return whether a packed forward pass of this model needs a `recurrent_backend`."""
    return hasattr(model, "unhooked_forwards")


def replace_recurrent_functions(model: Any) -> bool:
    """Replace the known recurrences in the model's module of transformers. Return whether it has any.

    Without a backend, the replacements compute what the functions did before.
    """
    names = {type(part).__module__ for part in model.modules()}
    modules = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    functions = [(module, name) for module in modules for name in RECURRENCES if hasattr(module, name)]
    for module, name in functions:
        if not isinstance(function := getattr(module, name), _Dispatcher):
            setattr(module, name, _Dispatcher(function, RECURRENCES[name]))
    for module in modules:
        if not isinstance(fused := getattr(module, FUSED_MAMBA, None), partial | None):
            setattr(module, FUSED_MAMBA, partial(_unless_packed, fused))
    return bool(functions)


def hook_recurrent_layers(model: Any) -> None:
    """Make the model's layers accept `recurrent_backend`, if its code has any of the known recurrences."""
    if has_recurrent_layers(model) or not replace_recurrent_functions(model):
        return
    model.unhooked_forwards = {layer: layer.forward for layer in decoder_layers(model)}
    for number, (layer, forward) in enumerate(model.unhooked_forwards.items()):
        layer.forward = partial(_layer_forward, forward, number)


def unhook_recurrent_layers(model: Any) -> None:
    for layer, forward in vars(model).pop("unhooked_forwards", {}).items():
        layer.forward = forward


def torch_implementation(function: Any) -> Callable[..., Any]:
    """Return the plain torch code behind one of transformers' functions, which may call a kernel package."""
    if isinstance(function, nn.Module):  # the `kernels` package keeps the function in a module's closure
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _unless_packed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return None if _running.get() else function(*args, **options)


def _uses_kernels(tensor: Tensor) -> bool:
    """The kernel packages need a GPU, and do not compute in full fp32 precision."""
    return not tensor.is_cpu and tensor.dtype != torch.float32


# This wraps `forward`, because activation checkpointing does not run a module's hooks again.
@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _layer_forward(
    forward: Callable[..., Any],
    number: int,
    *args: Any,
    recurrent_backend: RecurrentBackend | None = None,
    **options: Any,
) -> Any:
    if recurrent_backend is None:
        if "attention_backend" in options:
            raise TypeError("without a recurrent_backend, state would leak between the packed sequences")
        return forward(*args, **options)
    token = _running.set((recurrent_backend, zip(itertools.repeat(number), itertools.count())))
    try:
        return forward(*args, **options)
    finally:
        _running.reset(token)


class _Dispatcher:
    """Replaces one of transformers' functions, and passes each call to the running layer's backend."""

    def __init__(self, function: Callable[..., Any], recurrence: Callable[..., Recurrence]) -> None:
        self._stock, self._torch, self._recurrence = function, torch_implementation(function), recurrence

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **options: Any) -> Any:
        first = next(value for value in (*args, *options.values()) if isinstance(value, Tensor))
        # The torch code would ignore these boundaries, which other code in this process may pass.
        has_boundaries = options.get("cu_seqlens") is not None or options.get("seq_idx") is not None
        function = self._stock if has_boundaries or _uses_kernels(first) else self._torch
        if (running := _running.get()) is None:
            return function(*args, **options)
        (backend, keys), recurrence = running, self._recurrence(function, *args, **options)
        # The scans keep their state in fp32, and autocast would round it at every chunk of the scan.
        with torch.autocast(first.device.type, enabled=False):
            return recurrence.result(backend.run(next(keys), recurrence))
