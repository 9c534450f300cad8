"""fp32 linear layers through oneDNN on x86 CPUs.

torch sends them to MKL, which takes a slow path on AMD's processors and is poor at the few rows of a
decoding step. oneDNN ships inside torch too, and does the same fp32 arithmetic.
"""

import platform
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

FEW_ROWS = 8


def use_onednn(model: nn.Module) -> None:
    """Change how the model's linear layers multiply, where that is possible. Their parameters stay."""
    if platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
                module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def can_pack(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _forward


def pack(layer: Any, weight: Tensor | None) -> None:
    """From now on multiply by this weight, in oneDNN's own order and with no gradient. `None` undoes it.

    A few rows then take little more time than reading the weight does.
    """
    layer.packed = None if weight is None else torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if (packed := getattr(layer, "packed", None)) is not None:
        return torch.ops.mkldnn._linear_pointwise(inputs, packed, layer.bias, "none", [], "")
    plain = (
        type(inputs) is Tensor and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    )
    if not (plain and inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel()):
        return nn.Linear.forward(layer, inputs)
    product = _Product.apply if torch.is_grad_enabled() else _product
    outputs = product(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs [..., k] times the transpose of weight [n, k]."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight = context.needs_input_grad
        return (
            _product(gradient, weight.t()) if for_inputs else None,
            _product(gradient.reshape(-1, len(weight)).t(), inputs.reshape(-1, weight.shape[1]).t())
            if for_weight
            else None,
        )
