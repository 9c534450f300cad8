"""Finds and compiles a model's decoder layers."""

from typing import Any

import torch

from envlib.runtime.errors import DistaffError
from modellib.architectures.recurrent_layers import decoder_layers as decoder_layers

RECOMPILE_LIMIT = 32
"""The recompile limit per function. Each attention backend compiles once with gradients and once without."""


def require_decoder_layers(model: Any, setting: str) -> list[Any]:
    """Return the decoder layers, or raise an error that names the trainer `setting` that needs them."""
    if not (layers := decoder_layers(model)):
        raise DistaffError(f"this model marks no decoder layers, which trainer.{setting} needs. Remove it")
    return layers


def compile_layers(model: Any) -> None:
    """Compile each layer separately, so that they share compiled code. `dynamic=True` fails under FSDP."""
    torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
    for layer in require_decoder_layers(model, "compile"):
        layer.forward = torch.compile(layer.forward)
