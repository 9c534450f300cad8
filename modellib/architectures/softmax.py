"""Attention whose softmax is not the plain one: it has a soft cap (Gemma 2) or learned sinks (gpt-oss)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

EXTRA_DIMS = 8
"""How many dimensions `with_sink_token` adds to a head. Fused kernels need a multiple of 8."""


@dataclass(frozen=True, eq=False)
class Softmax:
    """How an attention layer's softmax differs from the plain one."""

    cap: float | None = None
    """Each logit x becomes cap * tanh(x / cap)."""
    sinks: Tensor | None = None
    """One more logit for each query head. It takes its share of the probability, and has no value."""


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * (logits / cap).tanh() if cap else logits


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Compute attention through its matrix of logits. Return the output, and the log-sum-exps in fp32.

    The last two dimensions of the tensors are tokens and the head dimension. `mask` is additive.
    """
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    logits = soft_capped((scaled @ key.mT).float(), cap)
    logits = logits if mask is None else logits + mask
    return logits.softmax(-1).to(value.dtype) @ value, logits.logsumexp(-1)


def apply_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Turn the output of attention without sinks into that with them. `sinks` broadcasts to `lse`."""
    return output * (lse - sinks).sigmoid()[..., None].to(output.dtype)


def with_sink_token(query: Tensor, key: Tensor, value: Tensor, scaled_sinks: Tensor) -> list[Tensor]:
    """Express the sinks as a token in front of the others, so that a fused kernel can compute them.

    The token's value is zero. Its key is 1 in a new dimension, where the other keys are 0, and where each
    query holds its head's sink. `scaled_sinks` are the sinks divided by the scale of the logits.
    """
    width, column = query.shape[3], scaled_sinks.to(query.dtype).view(1, -1, 1, 1)
    query = torch.cat([query, pad(column, (0, EXTRA_DIMS - 1)).expand(*query.shape[:3], -1)], dim=3)
    key, value = (pad(states, (0, EXTRA_DIMS, 1, 0)) for states in (key, value))
    key[:, :, 0, width] = 1
    return [query, key, value]
