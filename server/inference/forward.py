"""One pass of the model: a token for every running sequence, and the new part of every new prompt."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from modellib.attention import attend_last
from modellib.reach import Reach
from server.inference.cache import Kept, KVCache, Pair, Row


def cached_logits(model: Any, cache: KVCache) -> Tensor:
    """The next token's logits for each row of the cache, as [rows, vocabulary]."""
    cache.reserve()
    ids: list[int] = []
    positions: list[int] = []
    last = []
    for row in cache.rows:
        ids += row.sequence.ids[row.filled :]
        positions += range(row.filled, len(row.sequence.ids))
        last.append(len(ids) - 1)
    return model(
        torch.tensor([ids], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        logits_to_keep=torch.tensor(last, device=model.device),
        use_cache=False,
        layout=_CacheLayout(cache, model.device),
    ).logits[0]


def plain_logits(model: Any, cache: KVCache) -> Tensor:
    """The same for any architecture, by computing each sequence afresh."""
    for row in cache.rows:
        row.filled, row.source = 0, None
    inputs = [torch.tensor([row.sequence.ids], device=model.device) for row in cache.rows]
    return torch.stack([model(ids, use_cache=False, logits_to_keep=1).logits[0, -1] for ids in inputs])


class _CacheLayout:
    """The running rows come first, with one token each. New rows follow, in the order they were added."""

    def __init__(self, cache: KVCache, device: torch.device) -> None:
        self._cache = cache
        filled = [row.filled for row in cache.rows if not row.new]
        self._running, self._length = len(filled), cache.held(max(filled, default=0) + 1)
        self._rows = torch.arange(len(filled), device=device)
        self._positions = torch.tensor(filled, dtype=torch.long, device=device)
        self._slots = cache.reach.slot(self._positions)
        self._masks: dict[Reach, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, reach: Reach
    ) -> Tensor:
        keys, values = blocks = self._cache.layer(layer, key, value)
        outputs, start = [], self._running
        if start:
            keys[self._rows, :, self._slots] = key[0, :, :start].transpose(0, 1)
            values[self._rows, :, self._slots] = value[0, :, :start].transpose(0, 1)
            outputs.append(self._decode(query[:, :, :start], keys, values, scale, reach))
        for index, row in enumerate(self._cache.rows[self._running :], self._running):
            end = start + len(row.sequence.ids) - row.filled
            self._copy_prefix(row, index, layer, blocks)
            seen_keys = self._append(row, keys[index], key[0, :, start:end])
            seen_values = self._append(row, values[index], value[0, :, start:end])
            outputs.append(
                attend_last(query[:, :, start:end], seen_keys[None], seen_values[None], scale, reach)
            )
            start = end
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _copy_prefix(self, row: Row, index: int, layer: int, blocks: Pair) -> None:
        """A source row is running or has had its turn, so this layer of it is complete."""
        if row.source is not None:
            held = self._cache.held(row.filled)
            for which, block in enumerate(blocks):
                source = (
                    row.source.layers[layer][which] if isinstance(row.source, Kept) else block[row.source]
                )
                block[index, :, :held] = source[:, :held]

    def _append(self, row: Row, stored: Tensor, new: Tensor) -> Tensor:
        """Store a row's new tokens, and return them after the earlier ones that they can reach."""
        known, length, reach = row.filled, len(row.sequence.ids), self._cache.reach
        if length <= reach.size:
            stored[:, known:length] = new
            return stored[:, :length]
        before, after = (torch.arange(*span, device=new.device) for span in [(known,), (known, length)])
        seen = torch.cat([stored[:, reach.slot(before[reach.covers(known - 1, before)])], new], dim=1)
        stays = reach.covers(length - 1, after)
        stored[:, reach.slot(after[stays])] = new[:, stays]
        return seen

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, reach: Reach
    ) -> Tensor:
        if reach not in self._masks:
            own, slots = self._positions[:, None], torch.arange(self._length, device=query.device)
            budget = self._cache.reach
            positions = slots.where(slots < budget.sinks, own - (own - slots) % budget.window)
            hidden = (slots > own) | ~reach.covers(own, positions)
            self._masks[reach] = query.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)[:, None, None]
        _, heads, count, width = query.shape
        # The heads that share a key head go in as that head's queries, so its keys are read once.
        grouped = query[0].transpose(0, 1).reshape(count, keys.shape[1], -1, width)
        seen = keys[:count, :, : self._length], values[:count, :, : self._length]
        output = scaled_dot_product_attention(grouped, *seen, self._masks[reach], scale=scale)
        return output.reshape(count, heads, -1).transpose(0, 1)[None]
