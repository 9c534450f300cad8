"""Attention for several sequences that are packed into one row of a stock transformers model's input.

The model is called with `attention_backend=...`, and each attention layer delegates to that backend. The
inference server's backend reads a KV cache, and the trainer's backend follows a prefix tree.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from envlib.runtime.errors import DistaffError, first_line
from modellib.architectures.probe import PackingProbe
from modellib.architectures.recurrent_layers import (
    has_recurrent_layers,
    hook_recurrent_layers,
    unhook_recurrent_layers,
)
from modellib.architectures.softmax import Softmax, apply_sinks, explicit_attention, with_sink_token
from modellib.attention_window import FULL_ATTENTION, AttentionWindow

QUERY_BLOCK = 256
LAYER_TYPES = {
    *("full_attention", "sliding_attention", "attention"),
    *("linear_attention", "conv", "mamba", "hybrid"),
    *("mlp", "moe"),
}
"""The layer types that may be probed. Others, such as chunked attention, differ only in long sequences."""

Scale = float | None
"""The factor that multiplies attention logits. `None` stands for 1 / sqrt(head dim)."""


class AttentionBackend(Protocol):
    """Computes attention for one forward pass, and knows which sequence each packed token belongs to."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: Scale,
        window: AttentionWindow,
        softmax: Softmax | None = None,
    ) -> Tensor:
        """Return the attention output of one layer. All tensors are [1, heads, packed tokens, head dim].

        `softmax` is passed only for a layer with a soft cap or learned sinks.
        """


def attend_last(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Scale,
    window: AttentionWindow,
    softmax: Softmax | None = None,
) -> Tensor:
    """Compute causal attention for the last n tokens of one sequence.

    `query` is [1, heads, n, head dim]. `key` and `value` are [1, KV heads, length, head dim], and end with
    the same n tokens.
    """
    attend: Callable[..., Tensor] = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    if softmax and softmax.cap:
        # No fused kernel has a cap, so each block's logits exist, and are recomputed in the backward pass.
        attend = partial(_attend_capped, scale=scale, softmax=softmax)
        attend = partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
    elif softmax and softmax.sinks is not None:
        return _attend_with_sinks(query, key, value, scale, window, softmax.sinks)
    length = key.shape[2]
    end = length - query.shape[2]
    if end == 0 and length <= window.size and not softmax:
        return attend(query, key, value, is_causal=True)
    # Splitting the queries into blocks skips most of the keys that the mask would hide.
    outputs = []
    for block in query.split(QUERY_BLOCK, dim=2) if query.shape[2] > QUERY_BLOCK else [query]:
        count = block.shape[2]
        window_start, end = end - window.window + 1, end + count
        visible = [_sinks_and_recent(states, window.sinks, window_start, end) for states in (key, value)]
        if end > window.size or block.is_cuda:
            mask = _mask(count, visible[0].shape[2], window, block.dtype, block.device)
            outputs.append(attend(block, *visible, mask))
        else:
            outputs.append(attend(block.flip(2), *visible, _flipped_causal(count, end, block.dtype)).flip(2))
    return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]


def _attend_capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Scale, softmax: Softmax
) -> Tensor:
    grouped = query.unflatten(1, (key.shape[1], -1))
    results = explicit_attention(grouped, key[:, :, None], value[:, :, None], mask, scale, softmax.cap)
    output, lse = (part.flatten(1, 2) for part in results)
    return output if softmax.sinks is None else apply_sinks(output, lse, softmax.sinks[:, None])


def _attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, scale: Scale, window: AttentionWindow, sinks: Tensor
) -> Tensor:
    """Attend with learned sinks, as one more token at the start, which never leaves the window."""
    count, width = query.shape[2], value.shape[3]
    scale = query.shape[3] ** -0.5 if scale is None else scale
    query, key, value = with_sink_token(query, key, value, sinks / scale)
    if count + 1 == key.shape[2]:  # with a query for that token too, the kernel needs no mask
        query = pad(query, (0, 0, 1, 0))
    output = attend_last(query, key, value, scale, AttentionWindow(window.window, window.sinks + 1))
    return output[:, :, -count:, :width]


def _sinks_and_recent(states: Tensor, sinks: int, start: int, end: int) -> Tensor:
    """Select the keys or values of the first `sinks` tokens, and of the tokens from `start` to `end`."""
    if start <= sinks:
        return states if end == states.shape[2] else states[:, :, :end]
    recent = states[:, :, start:end]
    return torch.cat([states[:, :, :sinks], recent], dim=2) if sinks else recent


@lru_cache(maxsize=16)
def _mask(
    count: int, length: int, window: AttentionWindow, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the additive mask for the last `count` of `length` tokens.

    The mask is cached so that all layers share one copy, because each layer saves it for the backward pass.
    """
    with torch.inference_mode(False):
        keys = torch.arange(length, device=device)
        queries = keys[-count:, None]
        visible = (keys <= queries) & window.covers(queries, keys)
        return torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill(~visible, -torch.inf)


def _flipped_causal(count: int, length: int, dtype: torch.dtype) -> Tensor:
    """Return the causal mask for queries in reverse order, without materializing it.

    In that order each row of the mask is the previous row shifted by one, so the mask is a view of a vector.
    """
    middle = 1 << length.bit_length()
    return _zeros_then_neg_inf(middle, dtype).as_strided((count, length), (1, 1), middle - length)


@lru_cache
def _zeros_then_neg_inf(zeros: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return pad(torch.zeros(zeros, dtype=dtype), (0, QUERY_BLOCK), value=-torch.inf)


def layer_window(attention: Any, sliding_window: int | None) -> AttentionWindow:
    """Return the configured window, or the layer's own sliding window if that is no larger."""
    window = getattr(attention, "configured_window", FULL_ATTENTION)
    return AttentionWindow(sliding_window) if sliding_window and sliding_window <= window.window else window


# Backends differ from one forward pass to the next, and compile their own kernels.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention_backend: AttentionBackend,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls in each layer. It delegates to the backend."""
    window = layer_window(module, options.get("sliding_window"))
    attend = attention_backend.attend
    if (cap := options.get("softcap")) or options.get("s_aux") is not None:
        attend = partial(attend, softmax=Softmax(cap, options.get("s_aux")))
    output = attend(module.layer_idx, query, key, value, options.get("scaling"), window)
    return output.transpose(1, 2).contiguous(), None


def _checked_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Refuse features that a short probe could miss, as they matter only at long lengths or large values."""
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    if unknown := sorted(tensors - {"position_ids", "cache_position", "s_aux"}):
        raise NotImplementedError(f"its attention takes {', '.join(unknown)}")
    if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
        raise NotImplementedError("its layers do not say which of them have a sliding window")
    return attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register("distaff", attention_forward)
AttentionInterface.register("distaff_checked", _checked_attention_forward)


@torch.no_grad()
def enable_packed_attention(model: Any) -> str | None:
    """Switch the model to packed sequences and return `None`, if a probe shows that its logits stay equal.

    Otherwise leave it its own attention, and return the reason as a clause about the model. If
    `has_recurrent_layers(model)` is true afterwards, each forward pass also needs a `recurrent_backend`.
    """
    config = model.config.get_text_config()
    if unsupported := sorted(set(getattr(config, "layer_types", None) or []) - LAYER_TYPES):
        return f"it has layers of type {', '.join(unsupported)}"
    hook_recurrent_layers(model)
    # Most hybrids do not declare that they take any attention function, so for them the probe decides.
    if not (model.is_backend_compatible() or has_recurrent_layers(model)):
        return "its attention cannot be replaced"
    keep_soft_cap(model)
    stock = model.config._attn_implementation
    probe = PackingProbe(model, attend_last)
    model.set_attn_implementation("distaff_checked")
    try:
        reason = probe.failure()
    except Exception as error:  # an unforeseen architecture may raise anything, and can still run unpacked
        reason = first_line(error)
    if reason or not probe.found_recurrence:
        unhook_recurrent_layers(model)
    model.set_attn_implementation(stock if reason else "distaff")
    return reason


def enable_packed_attention_like(model: Any, probed: Any) -> None:
    """Switch the model to packed sequences without a probe, which `probed`, of the same class, has passed."""
    model.set_attn_implementation(probed.config._attn_implementation)
    if has_recurrent_layers(probed):
        hook_recurrent_layers(model)


def has_soft_capped_attention(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def keep_soft_cap(model: Any) -> None:
    """Give a model with a soft cap eager attention. Older transformers default to SDPA, which has no cap."""
    if has_soft_capped_attention(model) and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")


def apply_attention_window(model: Any, window: AttentionWindow, unpackable: str | None) -> None:
    """Limit every attention layer to `window`. A layer whose own sliding window is no larger keeps it.

    `unpackable` is the result of `enable_packed_attention`. A window needs packed attention.
    """
    if unpackable and window != FULL_ATTENTION:
        raise DistaffError(
            f"this model cannot use a sliding window, because {unpackable}. Remove inference.kv_window"
        )
    for module in model.modules():
        if hasattr(module, "layer_idx"):
            module.configured_window = window
