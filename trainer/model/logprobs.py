"""Computes the trained tokens' log-probabilities and their gradient, on a prefix tree or on padded rows."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from envlib.runtime.errors import DistaffError
from modellib.architectures.recurrent_layers import has_recurrent_layers, replace_recurrent_functions
from modellib.attention import (
    apply_attention_window,
    enable_packed_attention,
    enable_packed_attention_like,
    has_soft_capped_attention,
    keep_soft_cap,
)
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from modellib.deferred import borrowed_weights
from modellib.moe_routers import Routers
from trainer.batching.collate import CollatedMicroBatch, TreeChunk, collate_padded, collate_tree, to_device
from trainer.batching.micro_batches import MicroBatch, MicroStep, padded_micro_steps, tree_micro_steps
from trainer.batching.prefix_tree import Tree
from trainer.batching.samples import TrainingSample
from trainer.distributed.world import World
from trainer.model.chunked_backward import ChunkAttention, KVBuffers, new_kv_buffers
from trainer.model.layers import decoder_layers
from trainer.model.lm_head import ChunkedLMHead, logprobs_and_entropy
from trainer.model.tree_attention import FLEX_BLOCK, attention_for
from trainer.model.tree_recurrence import CarriedStates, TreeRecurrence

log = logging.getLogger("distaff")

Chunk = Callable[[], Tensor]
"""Runs one chunk, and returns [tokens, 2]: the log-probability and entropy of each token that it predicts."""


class LogprobModel(nn.Module):
    """Wraps a causal language model to compute the log-probabilities of a micro-batch, and their gradient.

    `dtype` is the precision of the computation, which may differ from that of the weights. This class is a
    module so that FSDP can gather the embedding and a tied LM head for the same call.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        prefix_tree: bool,
        routers: Routers | None = None,
        window: AttentionWindow = FULL_ATTENTION,
        world: World | None = None,
        like: Any = None,
    ) -> None:
        """With `routers`, the samples' routed experts are replayed. `window` limits attention.

        `like` is a model that has passed the start-up probes. A model of the same class then skips them.
        """
        super().__init__()
        self.model, self._dtype, self._routers = model, dtype, routers
        self._world = world = world or World(model.device)
        self._multiple = math.lcm(world.tp_size, FLEX_BLOCK if world.device.type == "cuda" else 1)
        self.head = ChunkedLMHead(model, sharded=world.world_size > 1)
        replace_recurrent_functions(model)  # so that no forward pass in fp32 reaches a kernel package
        keep_soft_cap(model)
        reason = None
        if prefix_tree and type(like) is type(model):
            enable_packed_attention_like(model, like)
        elif prefix_tree:
            with borrowed_weights(model, decoder_layers(model), world.device):
                reason = self.head.incompatibility() or enable_packed_attention(model)
        apply_attention_window(model, window, reason)
        if reason and world.tp_size > 1:
            raise DistaffError(f"this model cannot be split, as {reason}. Remove trainer.tensor_parallel")
        if reason:
            log.warning("training on padded rows, because this model cannot use the prefix tree: %s", reason)
        self.uses_tree = prefix_tree and not reason

    def micro_steps(self, samples: list[TrainingSample], max_tokens: int) -> list[MicroStep]:
        """Split samples into micro-steps, each with a micro-batch for every data-parallel rank.

        `max_tokens` is the most tokens that go through the model at once.
        """
        if not self.uses_tree:
            return padded_micro_steps(samples, max_tokens, self._world.dp_size)
        rounded = max(1, max_tokens // self._multiple) * self._multiple
        return tree_micro_steps(samples, rounded, self._world.dp_size)

    def prepare(self, batch: MicroBatch) -> CollatedMicroBatch:
        """Collate a micro-batch on the host. This creates no tensors, so any thread may call it."""
        shape = self._routers.shape if self._routers else None
        return collate_tree(batch, self._multiple, shape) if self.uses_tree else collate_padded(batch, shape)

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch | CollatedMicroBatch) -> Tensor:
        """Return [trained tokens] in fp32, sample after sample, each at its sampling temperature."""
        chunks, index = self._chunks(batch)
        return torch.cat([self(chunk) for chunk in chunks])[index, 0]

    def backward(
        self, batch: MicroBatch | CollatedMicroBatch, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """Accumulate the gradient of `loss(logprobs, entropies)`, with one chunk's activations at a time."""
        (*earlier, last), index = self._chunks(batch)
        with torch.no_grad():
            leaves = [self(chunk).requires_grad_() for chunk in earlier]
        loss(*torch.cat([*leaves, self(last)])[index].unbind(1)).backward()
        for chunk, leaf in zip(reversed(earlier), reversed(leaves), strict=True):
            self(chunk).backward(leaf.grad)

    def forward(self, chunk: Chunk) -> Tensor:
        # Without gradients, autocast's cache would only hold a second copy of all the weights.
        mixed, cached = self._dtype != torch.float32, torch.is_grad_enabled()
        with torch.autocast(self._world.device.type, self._dtype, enabled=mixed, cache_enabled=cached):
            return chunk()

    def _chunks(self, batch: MicroBatch | CollatedMicroBatch) -> tuple[list[Chunk], Tensor | slice]:
        """Return the chunks, and the index that selects the samples' trained tokens from their results."""
        micro_batch = self.prepare(batch) if isinstance(batch, MicroBatch) else batch
        experts = None if micro_batch.experts is None else self._tensor(micro_batch.experts)
        if (layout := micro_batch.layout) is None:
            return [partial(self._run_padded, micro_batch.samples, experts)], slice(None)
        buffers = new_kv_buffers(len(layout.tree.tokens)) if len(layout.chunks) > 1 else None
        run = partial(self._run_tree, layout.tree, experts, buffers, {})
        return [partial(run, chunk) for chunk in layout.chunks], self._tensor(layout.order)

    def _run_tree(
        self,
        tree: Tree,
        experts: Tensor | None,
        buffers: KVBuffers | None,
        states: CarriedStates,
        chunk: TreeChunk,
    ) -> Tensor:
        span, device = chunk.span, self._world.device
        nodes = slice(span.start, span.stop)
        attention = attention_for(tree, span, device, has_soft_capped_attention(self.model))
        backends: dict[str, Any] = {
            "attention_backend": attention if buffers is None else ChunkAttention(attention, span, buffers)
        }
        if has_recurrent_layers(self.model):
            backends["recurrent_backend"] = TreeRecurrence(tree, span, device, states)
        with self._replaying(None if experts is None else experts[nodes]):
            hidden = self.model.base_model(
                self._tensor(tree.tokens[None, nodes]),
                position_ids=self._tensor(tree.depths[None, nodes]),
                use_cache=False,
                **backends,
            ).last_hidden_state[0]
        hidden = hidden[self._tensor(chunk.parents)]
        targets, temperatures = self._tensor(chunk.targets), self._tensor(chunk.temperatures)
        return self.head.logprobs_and_entropy(hidden, targets, temperatures)

    def _run_padded(self, samples: list[TrainingSample], experts: Tensor | None) -> Tensor:
        inputs = [self._tensor(sample.input_ids).long() for sample in samples]
        mask = pad_sequence([torch.ones_like(ids) for ids in inputs], batch_first=True)
        padded = pad_sequence(inputs, batch_first=True)
        with self._replaying(experts):
            logits = self.model(padded, attention_mask=mask, use_cache=False).logits
        rows = np.repeat(np.arange(len(samples)), [len(sample.loss_positions) for sample in samples])
        positions = np.concatenate([sample.loss_positions for sample in samples])
        targets = self._tensor(np.concatenate([sample.targets for sample in samples]))
        temperatures = np.array([sample.temperature for sample in samples], dtype=np.float32)[rows]
        selected = logits[self._tensor(rows), self._tensor(positions)]
        return logprobs_and_entropy(selected, targets, self._tensor(temperatures))

    def _replaying(self, experts: Tensor | None) -> AbstractContextManager[None]:
        return self._routers.forcing(experts) if self._routers else nullcontext()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._world.device)
