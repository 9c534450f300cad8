"""One pass of the model: a token for every running sequence, and the new part of every new prompt."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from modellib.attention import attend_last
from server.inference.cache import Kept, KVCache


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
        self._running, self._length = len(filled), max(filled, default=0) + 1
        self._rows = torch.arange(len(filled), device=device)
        self._places = torch.tensor(filled, dtype=torch.long, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        keys, values = self._cache.layer(layer, key, value)
        outputs, start = [], self._running
        if start:
            keys[self._rows, :, self._places] = key[0, :, :start].transpose(0, 1)
            values[self._rows, :, self._places] = value[0, :, :start].transpose(0, 1)
            outputs.append(self._decode(query[:, :, :start], keys, values, scale, window))
        for index, row in enumerate(self._cache.rows[self._running :], self._running):
            known, length = row.filled, len(row.sequence.ids)
            end = start + length - known
            for which, (block, new) in enumerate([(keys, key), (values, value)]):
                # A source row comes earlier in this loop or is running, so this layer of it is complete.
                if row.source is not None:
                    source = (
                        row.source.layers[layer][which] if isinstance(row.source, Kept) else block[row.source]
                    )
                    block[index, :, :known] = source[:, :known]
                block[index, :, known:length] = new[0, :, start:end]
            seen = keys[index : index + 1, :, :length], values[index : index + 1, :, :length]
            outputs.append(attend_last(query[:, :, start:end], *seen, scale, window))
            start = end
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            distance = self._places[:, None] - torch.arange(self._length, device=query.device)
            hidden = (distance < 0) | (distance >= (window or self._length))
            self._masks[window] = query.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)[:, None, None]
        _, heads, count, width = query.shape
        # The heads that share a key head go in as that head's queries, so its keys are read once.
        grouped = query[0].transpose(0, 1).reshape(count, keys.shape[1], -1, width)
        seen = keys[:count, :, : self._length], values[:count, :, : self._length]
        output = scaled_dot_product_attention(grouped, *seen, self._masks[window], scale=scale)
        return output.reshape(count, heads, -1).transpose(0, 1)[None]
