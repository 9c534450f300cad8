"""Attention over a prefix tree, with no mask that is quadratic in the whole pass."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from modellib.attention import attend_last
from trainer.tree import Tree

FLEX_BLOCK = 128


class BranchLayout:
    """One fused call for each branch, over its own path. For CPUs, where FlexAttention has no backward."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tokens = torch.as_tensor(tree.tokens, device=device)
        self.depths = torch.as_tensor(tree.depths, device=device)
        paths = [path for path, added in zip(tree.paths, tree.added, strict=True) if added]
        self._added, self._lengths = [added for added in tree.added if added], [len(path) for path in paths]
        self._paths = torch.as_tensor(np.concatenate(paths), device=device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if len(self._added) == 1:
            return attend_last(query, key, value, scale, window)
        # One gather and one split for all branches: the backward of each slice would fill a whole pass.
        keys, values = (
            whole[0].transpose(0, 1).index_select(0, self._paths).split(self._lengths)
            for whole in (key, value)
        )
        queries = query[0].transpose(0, 1).split(self._added)
        outputs = []
        for branch in zip(queries, keys, values, strict=True):
            own, seen_keys, seen_values = (part.transpose(0, 1)[None] for part in branch)
            outputs.append(attend_last(own, seen_keys, seen_values, scale, window).transpose(1, 2))
        return torch.cat(outputs, dim=1).transpose(1, 2)


class FlexLayout:
    """One block-sparse kernel for the whole tree. For GPUs."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        count = len(tree.tokens)
        padding = np.arange(count, -(-count // FLEX_BLOCK) * FLEX_BLOCK)  # tokens that see only themselves
        self.tokens = torch.as_tensor(np.pad(tree.tokens, (0, len(padding))), device=device)
        self.depths = torch.as_tensor(np.pad(tree.depths, (0, len(padding))), device=device)
        self._ends = torch.as_tensor(np.concatenate([tree.subtree_end, padding + 1]), device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._block_mask(window)
        attention: Any = _compiled(flex_attention, None) if query.is_cuda else flex_attention
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        return attention(query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True)

    def _block_mask(self, window: int | None) -> BlockMask:
        ends, depths = self._ends, self.depths

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            ancestor = (key <= query) & (query < ends[key])
            return ancestor if window is None else ancestor & (depths[query] - depths[key] < window)

        # With static shapes this takes minutes to compile at 10,000 tokens.
        create = _compiled(create_block_mask, True) if ends.is_cuda else create_block_mask
        return create(sees, None, None, len(ends), len(ends), device=ends.device)


def layout_for(tree: Tree, device: torch.device) -> BranchLayout | FlexLayout:
    """A tree of one branch is plain causal attention, which beats FlexAttention."""
    branches = sum(1 for added in tree.added if added)
    return FlexLayout(tree, device) if device.type == "cuda" and branches > 1 else BranchLayout(tree, device)


@cache
def _compiled(function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic)
