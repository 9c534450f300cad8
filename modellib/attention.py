"""Attention for sequences that are packed into one row of a stock transformers model.

The model is called with `layout=...`, and each of its attention layers hands over to that layout.
The sampler's layout reads a KV cache; the trainer's is a prefix tree.
"""

from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from envlib.errors import first_line

QUERY_BLOCK = 256


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All tensors, and the result, are [1, heads, packed tokens, width]."""


def attend_last(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Causal attention for the last tokens of one sequence.

    query [1, heads, n, width]; key and value [1, key heads, length, width], ending with the same n tokens.
    """
    length = key.shape[2]
    first = length - query.shape[2]
    if first == 0 and (window is None or window >= length):
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    # Blocks of queries keep the mask linear in the length, and skip most of what it would hide.
    origin = max(1024, 1 << length.bit_length())
    band = _band(origin, window, query.dtype, query.device)
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2) if query.shape[2] > QUERY_BLOCK else [query]:
        start, end = 0 if window is None else max(0, first - window + 1), first + block.shape[2]
        mask = band[: block.shape[2], origin - first + start : origin - first + end]
        if mask.is_cuda:
            mask = mask.clone()  # fused kernels need it aligned
        seen = (key, value) if end - start == length else (key[:, :, start:end], value[:, :, start:end])
        outputs.append(scaled_dot_product_attention(block, *seen, mask, scale=scale, enable_gqa=True))
        first = end
    return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]


@lru_cache(maxsize=16)
def _band(origin: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The additive mask of a block of queries that begins at `origin`. Any other is a slice of it."""
    with torch.inference_mode(False):
        keys = torch.arange(origin + QUERY_BLOCK, device=device)
        distance = keys[origin:, None] - keys
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill(hidden, -torch.inf)


def _hand_over(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    **options: Any,
) -> tuple[Tensor, None]:
    output = layout.attend(
        module.layer_idx, query, key, value, options.get("scaling"), options.get("sliding_window")
    )
    return output.transpose(1, 2).contiguous(), None


def _hand_over_checked(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    """Refuses what a short probe could miss, because it matters only at length or at large values."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has soft caps or sinks")
    if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
        raise NotImplementedError("its layers do not say which of them have a sliding window")
    return _hand_over(module, *args, **options)


AttentionInterface.register("distaff", _hand_over)
AttentionInterface.register("distaff_checked", _hand_over_checked)


class _Fork:
    """Eight packed tokens: a stem of three, a branch of two, and another branch of three."""

    POSITIONS = (0, 1, 2, 3, 4, 3, 4, 5)
    SECOND = (0, 1, 2, 5, 6, 7)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        path = list(self.SECOND)
        first = attend_last(query[:, :, :5], key[:, :, :5], value[:, :, :5], scale, window)
        second = attend_last(query[:, :, 5:], key[:, :, path], value[:, :, path], scale, window)
        return torch.cat([first, second], dim=2)


@torch.no_grad()
def enable_layouts(model: Any) -> str | None:
    """Switch the model to packed attention. If that would change its results, leave it, and say why."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    if others := sorted(kinds - {"full_attention", "sliding_attention"}):
        return f"it has layers of the kind {', '.join(others)}"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    stock, tokens = model.config._attn_implementation, torch.arange(10, 18, device=model.device)[None]
    expected = model(tokens[:, list(_Fork.SECOND)], use_cache=False).logits[:, -3:].float()
    positions = torch.tensor([_Fork.POSITIONS], device=model.device)
    model.set_attn_implementation("distaff_checked")
    try:
        found = model(tokens, position_ids=positions, use_cache=False, layout=_Fork()).logits[:, -3:].float()
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.2
        same = (found - expected).norm() <= tolerance * expected.norm()
        reason = None if same else "packed sequences give other results than separate ones"
    except Exception as error:  # whatever stops an unforeseen architecture, the plain path still works
        reason = first_line(error)
    model.set_attn_implementation(stock if reason else "distaff")
    return reason
