"""Recurrent layers on a prefix tree: each segment is scanned once, starting from its parent's final state.

Within a chunk, autograd sums the gradients that a fork's branches give to its state. Between chunks, a state
is carried forward and its gradient is carried back, as with keys and values.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modellib.architectures.recurrences import Recurrence
from modellib.architectures.recurrent_layers import StateKey
from trainer.batching.collate import to_device
from trainer.batching.prefix_tree import NO_PARENT, Segment, Tree

FREE_PADDING = 32
"""A segment may be padded by this many tokens, or by a quarter of its length, to share a scan with others."""

CarriedStates = dict[tuple[StateKey, int], Tensor]
"""The states that later chunks of a micro-batch start from, by the node that they follow.

Each is a leaf tensor, whose `grad` collects the gradient from those chunks.
"""


class TreeRecurrence:
    """The recurrent backend for the nodes `span` of a tree. All chunks of the tree share `carried`."""

    def __init__(self, tree: Tree, span: range, device: torch.device, carried: CarriedStates) -> None:
        self._span, self._carried = span, carried
        self._batches = _batches(tree.segments(span))
        self._sizes = [len(batch) * len(batch[0].nodes) for batch in self._batches]
        # The padding repeats a segment's last token. Its outputs are dropped, so it gets no gradient.
        rows = [(segment.nodes, len(batch[0].nodes)) for batch in self._batches for segment in batch]
        nodes = np.concatenate([(row.start + np.arange(width)).clip(max=row[-1]) for row, width in rows])
        self._to_rows = to_device(nodes - span.start, device)
        self._to_nodes = to_device(np.unique(nodes, return_index=True)[1], device)

    def run(self, key: StateKey, recurrence: Recurrence) -> Tensor:
        # Under FSDP, all ranks must agree on which layers have a backward pass, whatever their trees are.
        differentiable = any(part.requires_grad for part in recurrence.inputs)
        states: dict[int, Tensor] = {}

        def state_after(node: int) -> Tensor:
            if node >= self._span.start:
                return states[node]
            return self._carried[key, node] if differentiable else self._carried[key, node].detach()

        # One gather and one split serve all scans. With a slice for each, every slice's backward pass would
        # fill a gradient as large as the chunk.
        columns = (part[0].index_select(0, self._to_rows).split(self._sizes) for part in recurrence.inputs)
        outputs = []
        for batch, *inputs in zip(self._batches, *columns, strict=True):
            first, last_node = batch[0], batch[0].nodes[-1]
            initial = None if first.parent == NO_PARENT else torch.cat([state_after(s.parent) for s in batch])
            output, final = recurrence.scan([part.unflatten(0, (len(batch), -1)) for part in inputs], initial)
            if first.last_child > last_node:
                states[last_node] = final
            if first.last_child >= self._span.stop:
                output = self._carry((key, last_node), output, final)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._to_nodes)[None]

    def _carry(self, name: tuple[StateKey, int], output: Tensor, state: Tensor) -> Tensor:
        """Keep a state for later chunks, and tie their gradient for it to the backward pass of `output`."""
        if name not in self._carried:
            self._carried[name] = state.detach().to(torch.float32, copy=True).requires_grad_()
        return _WithCarriedGradient.apply(output, state, [self._carried[name]])


def _batches(segments: list[Segment]) -> list[list[Segment]]:
    """Group the segments into scans, each with its longest segment first. Parents come before children.

    Padding would change a final state, so only segments without children are scanned together.
    """
    inner = [[segment] for segment in segments if segment.last_child >= segment.nodes.stop]
    leaves = [segment for segment in segments if segment.last_child < segment.nodes.stop]
    batches: list[list[Segment]] = []
    for leaf in sorted(leaves, key=lambda leaf: (leaf.parent == NO_PARENT, -len(leaf.nodes))):
        if batches and _can_join(leaf, batches[-1][0]):
            batches[-1].append(leaf)
        else:
            batches.append([leaf])
    return inner + batches


def _can_join(leaf: Segment, longest: Segment) -> bool:
    padding = len(longest.nodes) - len(leaf.nodes)
    same_kind = (leaf.parent == NO_PARENT) == (longest.parent == NO_PARENT)
    return same_kind and padding <= max(FREE_PADDING, len(leaf.nodes) // 4)


class _WithCarriedGradient(torch.autograd.Function):
    """Returns `output`. The backward pass gives `state` the gradient that its carried copy has collected."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, state: Tensor, carried: list[Tensor]) -> Tensor:
        (ctx.carried,) = carried  # it is in a list so that autograd does not take it for an input
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, ctx.carried.grad, None
