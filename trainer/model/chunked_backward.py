"""Attention across the chunks of a long micro-batch.

Each chunk passes its keys and values forward to later chunks, which pass their gradients back.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from modellib.architectures.softmax import Softmax
from modellib.attention import AttentionBackend, Scale
from modellib.attention_window import AttentionWindow


class KVBuffer:
    """One layer's keys or values for every node of the prefix tree: [1, heads, nodes, head dim]."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._stored: Tensor | None = None
        self._grad: Tensor | None = None

    def extend(self, new: Tensor, span: range) -> Tensor:
        """Store a chunk's keys or values, and return a view of them and those of all earlier chunks."""
        if self._stored is None:
            self._stored = new.new_empty(*new.shape[:2], self._nodes, new.shape[3])
        self._stored[:, :, span.start : span.stop] = new
        return self._stored.data[:, :, : span.stop]

    def accumulate_grad(self, gradient: Tensor, span: range) -> Tensor:
        """Accumulate a chunk's gradient for all keys or values that it attended to.

        Return the total gradient for the chunk's own span, which includes the contributions of later chunks.
        """
        # The last chunk runs its backward pass first, so its gradient covers all nodes.
        if self._grad is None:
            self._grad = torch.zeros_like(gradient, dtype=torch.float32)
        self._grad[:, :, : span.stop] += gradient
        return self._grad[:, :, span.start : span.stop].to(gradient.dtype, copy=True)


KVBuffers = dict[tuple[int, str], KVBuffer]
"""The buffers of one micro-batch, by layer index and by "keys" or "values"."""


def new_kv_buffers(nodes: int) -> KVBuffers:
    return defaultdict(lambda: KVBuffer(nodes))


class ChunkAttention:
    """Wraps an attention backend, so that the chunk `span` also attends to the chunks before it."""

    def __init__(self, backend: AttentionBackend, span: range, buffers: KVBuffers) -> None:
        self._backend, self._span, self._buffers = backend, span, buffers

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
        keys = _Extend.apply(key.to(value.dtype), self._buffers[layer, "keys"], self._span)
        values = _Extend.apply(value, self._buffers[layer, "values"], self._span)
        options = {"softmax": softmax} if softmax else {}
        return self._backend.attend(layer, query, keys, values, scale, window, **options)


class _Extend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, new: Tensor, buffer: KVBuffer, span: range) -> Tensor:
        ctx.buffer, ctx.span = buffer, span
        return buffer.extend(new, span)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.buffer.accumulate_grad(gradient, ctx.span), None, None
