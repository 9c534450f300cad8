"""Decode attention: one new token of every running sequence attends to the KV cache."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from modellib.architectures.softmax import Softmax, apply_sinks, explicit_attention
from modellib.attention import Scale
from modellib.attention_window import AttentionWindow
from server.inference.cache import KeysAndValues, KVCache, SharedPrefix, Slot


@dataclass(frozen=True)
class _PrefixGroup:
    """The slots that share one prefix, with their mask for one kind of attention layer."""

    prefix: SharedPrefix
    slots: Tensor | None
    """The indices of the slots. `None` stands for all slots."""
    mask: Tensor | None
    """[slots x query heads per KV head, prefix length], or `None` if every slot sees the whole prefix."""


class DecodeAttention:
    """The attention backend for the decoding slots of one forward pass, which must be the cache's first.

    A shared prefix is read once for all its slots. Each slot's attention over the prefix is then merged with
    the attention over its own tokens, weighted by their log-sum-exps (Juravsky et al., Hydragen).
    """

    def __init__(self, cache: KVCache, slots: list[Slot], device: torch.device) -> None:
        self._slots, self._cache_window = slots, cache.window
        self._length = cache.stored_length(max(slot.filled - slot.start for slot in slots) + 1)
        # The views are made now, because each operation costs more once a layer's weights have flushed the
        # CPU's caches.
        self._views = cache.views(len(slots), self._length)
        self._positions = torch.tensor([slot.filled for slot in slots], device=device)
        self._starts = torch.tensor([slot.start for slot in slots], device=device)
        self._write_indices = cache.window.cache_index(self._positions - self._starts).view(-1, 1, 1, 1)
        self._masks: dict[tuple[AttentionWindow, int], tuple[Tensor, list[_PrefixGroup]]] = {}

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
        """Store the new keys and values, and attend. All tensors are [1, heads, slots, head dim]."""
        keys, _ = cached = self._views[layer]
        _, heads, count, width = query.shape
        for stored, new in zip(cached, (key.transpose(0, 2), value.transpose(0, 2)), strict=True):
            stored.scatter_(2, self._write_indices.expand(new.shape), new)
        # The query heads that share a KV head become that head's queries, so its keys are read once.
        grouped = query.transpose(0, 2).reshape(count, keys.shape[1], -1, width)
        if (kind := (window, grouped.shape[2])) not in self._masks:
            self._masks[kind] = self._slot_mask(window, query.dtype), self._prefix_groups(*kind, query.dtype)
        mask, groups = self._masks[kind]
        if groups or softmax:
            cap = softmax.cap if softmax else None
            output, lse = _attention_and_lse(grouped, *cached, mask, scale, cap)
            if softmax and softmax.sinks is not None:
                sinks = softmax.sinks.view(lse.shape[1:]).float()
                output, lse = apply_sinks(output, lse, sinks), lse.logaddexp(sinks)
            for group in groups:
                prefix = group.prefix.layers[layer]
                if group.slots is None:
                    _merge_prefix(output, lse, grouped, prefix, group.mask, scale, cap)
                else:
                    merged, group_lse, queries = (
                        part.index_select(0, group.slots) for part in (output, lse, grouped)
                    )
                    _merge_prefix(merged, group_lse, queries, prefix, group.mask, scale, cap)
                    output.index_copy_(0, group.slots, merged)
        else:
            output = scaled_dot_product_attention(grouped, *cached, mask, scale=scale)
        return output.reshape(1, count, heads, -1).transpose(1, 2)

    def _slot_mask(self, window: AttentionWindow, dtype: torch.dtype) -> Tensor:
        """Return the additive mask over the tokens that each slot stores itself."""
        cache_window, starts = self._cache_window, self._starts[:, None]
        last, indices = self._positions[:, None] - starts, torch.arange(self._length, device=starts.device)
        positions = indices.where(indices < cache_window.sinks, last - (last - indices) % cache_window.window)
        masked = (indices > last) | ~window.covers(last + starts, positions + starts)
        return torch.zeros_like(masked, dtype=dtype).masked_fill(masked, -torch.inf)[:, None, None]

    def _prefix_groups(self, window: AttentionWindow, group: int, dtype: torch.dtype) -> list[_PrefixGroup]:
        members = defaultdict(list)
        for index, slot in enumerate(self._slots):
            if slot.prefix:
                members[slot.prefix].append(index)
        groups = []
        for prefix, indices in members.items():
            slots, positions = torch.tensor(indices), torch.arange(prefix.length)
            in_window = window.covers(self._positions[slots, None], positions)
            visible = (positions < self._starts[slots, None]) & in_window
            mask = None
            if not visible.all():
                # The mask is finite, because -inf would give NaN if a window hid the whole prefix.
                slot_masks = torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)
                mask = slot_masks.repeat_interleave(group, dim=0)
            groups.append(_PrefixGroup(prefix, None if len(slots) == len(self._slots) else slots, mask))
        return groups


def _merge_prefix(
    output: Tensor,
    lse: Tensor,
    queries: Tensor,
    prefix: KeysAndValues,
    mask: Tensor | None,
    scale: Scale,
    cap: float | None,
) -> None:
    """Merge the attention over a shared prefix into `output`, in place.

    `output` and `queries` are [slots, KV heads, query heads per KV head, head dim].
    """
    (count, heads, group, width), (keys, values) = queries.shape, prefix
    stacked = queries.transpose(0, 1).reshape(1, heads, -1, width)
    shared, shared_lse = _attention_and_lse(stacked, keys[None], values[None], mask, scale, cap)
    weight = (shared_lse.view(heads, count, group) - lse.transpose(0, 1)).sigmoid_()
    output.transpose(0, 1).lerp_(shared.view(heads, count, group, -1), weight.unsqueeze_(3).to(output.dtype))


def _attention_and_lse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Scale, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Return attention and its log-sum-exps. The kernel behind a CPU's SDPA has both, but has no soft cap."""
    if cap or not query.is_cpu:
        return explicit_attention(query, key, value, mask, scale, cap)
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
