"""Gradient checkpointing. transformers' own acts only in training mode, which would also bring dropout."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from envlib.errors import DistaffError
from modellib.routing import Routers


def recompute_layers(model: Any, routers: Routers | None) -> None:
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise DistaffError("this model marks no layers for trainer.gradient_checkpointing. Turn it off")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward, routers)


def _checkpointed(forward: Callable[..., Any], routers: Routers | None, *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    forced = routers.forced if routers else None

    def run(*inputs: Any) -> Any:
        # The second run comes in the backward pass, when the scorer's own forcing is over.
        with routers.forcing(forced) if routers else nullcontext():
            return forward(*inputs, **options)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
