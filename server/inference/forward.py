"""One forward pass, which decodes a token of every running sequence and prefills every new prompt."""

from typing import Any

import torch
from torch import Tensor

from modellib.architectures.softmax import Softmax
from modellib.attention import Scale, attend_last
from modellib.attention_window import AttentionWindow
from server.inference.cache import KVCache, Slot
from server.inference.decode_attention import DecodeAttention
from server.inference.recurrent.backend import CacheRecurrence
from server.inference.recurrent.cache import HybridCache


def cached_logits(model: Any, cache: KVCache) -> Tensor:
    """Return the next-token logits of each slot of the cache, as [slots, vocabulary]."""
    cache.reserve()
    ids: list[int] = []
    positions: list[int] = []
    last_tokens = []
    for slot in cache.slots:
        ids += slot.sequence.ids[slot.filled :]
        positions += range(slot.filled, len(slot.sequence.ids))
        last_tokens.append(len(ids) - 1)
    options = {"recurrent_backend": CacheRecurrence(cache)} if isinstance(cache, HybridCache) else {}
    return model(
        torch.tensor([ids], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        logits_to_keep=torch.tensor(last_tokens, device=model.device),
        use_cache=False,
        attention_backend=_CacheAttention(cache, model.device),
        **options,
    ).logits[0]


def uncached_logits(model: Any, cache: KVCache) -> Tensor:
    """Return the same logits as `cached_logits` for any architecture, by recomputing each sequence."""
    for slot in cache.slots:
        slot.filled, slot.source = 0, None
    inputs = [torch.tensor([slot.sequence.ids], device=model.device) for slot in cache.slots]
    return torch.stack([model(ids, use_cache=False, logits_to_keep=1).logits[0, -1] for ids in inputs])


class _CacheAttention:
    """The attention backend for a forward pass that may mix decoding and prefill.

    The decoding slots come first, with one token each. The new slots follow, in the order they were added.
    """

    def __init__(self, cache: KVCache, device: torch.device) -> None:
        running = [slot for slot in cache.slots if not slot.new]
        self._cache, self._running = cache, len(running)
        self._decoding = DecodeAttention(cache, running, device) if running else None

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
        if self._decoding and self._running == len(self._cache.slots):
            return self._decoding.attend(layer, query, key, value, scale, window, softmax)
        blocks, start, outputs = self._cache.layer(layer, key, value), self._running, []
        if self._decoding:
            decoded = query[:, :, :start], key[:, :, :start], value[:, :, :start]
            outputs.append(self._decoding.attend(layer, *decoded, scale, window, softmax))
        for index, slot in enumerate(self._cache.slots[self._running :], self._running):
            end = start + len(slot.sequence.ids) - slot.filled
            # A source slot is decoding or came earlier in this loop, so its keys and values for this layer
            # are complete.
            reused = [[], []] if slot.source is None else self._cache.stored(slot.source, layer, slot.filled)
            keys, values = (
                self._append(slot, block[index], earlier, new[0, :, start:end])
                for block, earlier, new in zip(blocks, reused, (key, value), strict=True)
            )
            for prefix in slot.fills:
                prefix.layers[layer] = (keys[:, : prefix.length].clone(), values[:, : prefix.length].clone())
            queries = query[:, :, start:end]
            outputs.append(attend_last(queries, keys[None], values[None], scale, window, softmax))
            start = end
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _append(self, slot: Slot, stored: Tensor, earlier: list[Tensor], new: Tensor) -> Tensor:
        """Store a new slot's keys or values, and return all that its new tokens can attend to."""
        computed, length, window = slot.filled, len(slot.sequence.ids), self._cache.window
        if length <= window.size:
            visible = torch.cat([*earlier, new], dim=1)
            stored[:, : length - slot.start] = visible[:, slot.start :]
            return visible
        if earlier:
            # With a sliding window no prefix is shared, so `earlier` has one part.
            stored[:, : self._cache.stored_length(computed)] = earlier[0]
        old_positions = torch.arange(computed, device=new.device)
        new_positions = torch.arange(computed, length, device=new.device)
        in_window = old_positions[window.covers(computed - 1, old_positions)]
        visible = torch.cat([stored[:, window.cache_index(in_window)], new], dim=1)
        kept = window.covers(length - 1, new_positions)
        stored[:, window.cache_index(new_positions[kept])] = new[:, kept]
        return visible
