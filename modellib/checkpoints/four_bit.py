"""Frozen linear layers in 4 bits, as in QLoRA (Dettmers et al.), on bitsandbytes' kernels.

bitsandbytes' own layer is not used. On some CPUs it repacks its weight for bf16 inference at the first call
without gradients, and its integer parameter would need special care in FSDP and in weight updates.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from envlib.runtime.errors import DistaffError, first_line
from modellib.checkpoints.dequantize import FourBitWeight

BLOCK_SIZE = 64
BYTES_PER_WEIGHT = 0.5 + 4 / BLOCK_SIZE
"""A 4-bit code, and a share of its block's fp32 scale."""


class FourBitLinear(nn.Linear):
    """A linear layer that dequantizes its weight for each forward and backward pass.

    The codes and scales are buffers, so each rank holds all of them.
    """

    codes: Tensor
    scales: Tensor
    down: Tensor
    up: Tensor

    def __init__(self, layer: nn.Linear, weight: FourBitWeight) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._format = weight.block_size, weight.kind, tuple(layer.weight.shape), layer.weight.dtype
        down, up = torch.empty(0, self.in_features), torch.empty(self.out_features, 0)
        for name, buffer in {"codes": weight.codes, "scales": weight.scales, "down": down, "up": up}.items():
            self.register_buffer(name, buffer, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantized copy, for code that reads a layer's weight itself."""
        weight = _dequantize(self.codes, self.scales, self._format)
        return (weight + self.up @ self.down).to(weight.dtype) if len(self.down) else weight

    def add_low_rank(self, down: Tensor, up: Tensor) -> None:
        """Add `up @ down` to the weight. It is kept apart, because rounding to 4 bits would erase it."""
        self.down, self.up = torch.cat([self.down, down]), torch.cat([self.up, up], dim=1)

    def forward(self, input: Tensor) -> Tensor:
        outputs = _Matmul.apply(input, self.codes, self.scales, self._format)
        if len(self.down):
            outputs = outputs + linear(linear(input, self.down.to(input.dtype)), self.up.to(input.dtype))
        return outputs if self.bias is None else outputs + self.bias


def quantize(weight: Tensor) -> FourBitWeight:
    """Round a matrix to NF4."""
    _require_kernels()
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(weight, BLOCK_SIZE, "nf4", torch.uint8)
    return FourBitWeight(codes, scales, BLOCK_SIZE, "nf4")


def quantize_layers(model: Any, paths: list[str], read: Callable[[str], FourBitWeight]) -> None:
    """Replace the linear layers at `paths`. `read` returns a weight in 4 bits, given its name."""
    _require_kernels()
    for path in paths:
        model.set_submodule(path, FourBitLinear(model.get_submodule(path), read(f"{path}.weight")))


def dequantize_layers(model: Any) -> None:
    """Replace each 4-bit layer by a plain one that has the same rounded weight."""
    for path in [path for path, layer in model.named_modules() if isinstance(layer, FourBitLinear)]:
        layer = model.get_submodule(path)
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(layer.weight), layer.bias
        model.set_submodule(path, plain)


def _require_kernels() -> None:
    try:
        import bitsandbytes  # noqa: F401 (registers its operators with torch)
    except ImportError as error:
        raise DistaffError(
            f"4-bit loading needs bitsandbytes. Install Distaff with its [8bit] extra ({first_line(error)})"
        ) from None


def _dequantize(codes: Tensor, scales: Tensor, weight_format: tuple[Any, ...]) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, *weight_format)


class _Matmul(torch.autograd.Function):
    """Saves only the 4-bit weight for the backward pass. Plain autograd would keep the dequantized one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor, weight_format: Any) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.weight_format = weight_format
        return linear(inputs, _dequantize(codes, scales, weight_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        codes, scales = ctx.saved_tensors
        return gradient @ _dequantize(codes, scales, ctx.weight_format).to(gradient.dtype), None, None, None
