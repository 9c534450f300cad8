"""Attention over a prefix tree, without a mask that is quadratic in the size of the micro-batch.

A backend's queries are a span of the tree's nodes. Its keys and values are all nodes up to the span's end.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from modellib.architectures.softmax import Softmax, apply_sinks, soft_capped
from modellib.attention import AttentionBackend, Scale, attend_last
from modellib.attention_window import AttentionWindow
from trainer.batching.collate import to_device
from trainer.batching.prefix_tree import Tree

FLEX_BLOCK = 128
MAX_CAUSAL_CALLS = 16
"""With more attention calls per layer than this, a GPU would be kept waiting for the host."""


class BranchAttention:
    """Makes one fused attention call for each branch, over the branch's path from the root.

    A CPU always uses this backend, because FlexAttention has no backward pass there.
    """

    def __init__(self, tree: Tree, span: range, device: torch.device) -> None:
        counts, paths = zip(*tree.branches(span), strict=True)
        self._counts, self._lengths = list(counts), [len(path) for path in paths]
        self._paths = to_device(np.concatenate(paths), device)
        self._unbranched = len(paths[0]) == span.stop
        self._is_whole_tree = len(span) == len(tree.tokens)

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
        if self._unbranched:
            return attend_last(query, key, value, scale, window, softmax)

        def attend(*parts: Tensor) -> Tensor:
            branch, path_keys, path_values = (part.transpose(0, 1)[None] for part in parts)
            return attend_last(branch, path_keys, path_values, scale, window, softmax).transpose(1, 2)

        def gather_and_attend(branch: Tensor, keys: Tensor, values: Tensor, path: Tensor) -> Tensor:
            return attend(branch, keys.index_select(0, path), values.index_select(0, path))

        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        queries = query.split(self._counts)
        if self._is_whole_tree:
            # One gather and one split serve all branches. With a slice for each, every slice's backward pass
            # would fill a gradient as large as the micro-batch.
            keys, values = (part.index_select(0, self._paths).split(self._lengths) for part in (key, value))
            outputs = list(map(attend, queries, keys, values))
        else:
            # A chunk's paths can be far longer than the chunk, so their copies are recomputed, not saved.
            outputs = [
                checkpoint(gather_and_attend, branch, key, value, path, use_reentrant=False)
                for branch, path in zip(queries, self._paths.split(self._lengths), strict=True)
            ]
        return torch.cat(outputs, dim=1).transpose(1, 2)


class FlexTreeAttention:
    """Runs one block-sparse FlexAttention kernel for the whole span, on a GPU.

    Both ends of the span must be multiples of `FLEX_BLOCK`.
    """

    def __init__(self, tree: Tree, span: range, device: torch.device) -> None:
        self._span = span
        self._depths = to_device(tree.depths[: span.stop], device)
        self._ends = to_device(tree.subtree_end[: span.stop], device)
        self._masks: dict[AttentionWindow, BlockMask] = {}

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
        if window not in self._masks:
            self._masks[window] = self._block_mask(window)
        attention: Any = _compiled(flex_attention, None) if query.is_cuda else flex_attention
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        options: dict[str, Any] = {"block_mask": self._masks[window], "scale": scale, "enable_gqa": True}
        if softmax and softmax.cap:
            options["score_mod"] = _cap_score(softmax.cap)
        if not softmax or softmax.sinks is None:
            return attention(query, key, value, **options)
        output, auxiliary = attention(query, key, value, return_aux=AuxRequest(lse=True), **options)
        return apply_sinks(output, auxiliary.lse, softmax.sinks[:, None])

    def _block_mask(self, window: AttentionWindow) -> BlockMask:
        ends, depths = self._ends, self._depths
        # These are tensors, because the kernel would be recompiled for each new Python number.
        first, size, sinks = (ends.new_tensor(n) for n in (self._span.start, window.window, window.sinks))

        def ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query + first) & (query + first < ends[key])

        def ancestor_in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            near = (depths[query + first] - depths[key] < size) | (depths[key] < sinks)
            return ancestor(batch, head, query, key) & near

        # With static shapes this takes minutes to compile at 10,000 tokens.
        create = _compiled(create_block_mask, True) if ends.is_cuda else create_block_mask
        mask_mod = ancestor if window.size >= len(ends) else ancestor_in_window
        return create(mask_mod, None, None, len(self._span), len(ends), device=ends.device)


def attention_for(tree: Tree, span: range, device: torch.device, soft_cap: bool = False) -> AttentionBackend:
    """Choose the attention backend for a span of the tree.

    On a GPU, a few whole samples that share no prefix use plain causal attention, which beats FlexAttention.
    That does not hold with a `soft_cap`, which only FlexAttention can fuse.
    """
    if device.type != "cuda":
        return BranchAttention(tree, span, device)
    branches = tree.branches(span)
    causal = len(branches) <= MAX_CAUSAL_CALLS and all(count == len(path) for count, path in branches)
    return (BranchAttention if causal and not soft_cap else FlexTreeAttention)(tree, span, device)


@cache
def _cap_score(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: soft_capped(score, cap)


@cache
def _compiled(function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic)
