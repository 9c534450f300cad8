"""The KV cache: a slot for each running sequence, and a prefix cache of finished sequences."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from envlib.types.prefixes import shared_length
from envlib.types.routed_experts import RoutedExperts
from modellib.architectures.recurrent_layers import StateKey
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from server.inference.sequence import Sequence

PREFIX_CACHE_FRACTION = 0.25
"""The fraction of the cache's memory that holds finished sequences."""
MAX_CACHED_PREFIXES = 256
GROWTH = 1.25
"""The factor by which slots are allocated longer than they need to be."""
MIN_SHARED_TOKENS = 256
"""A shorter common prefix is copied into each slot, because sharing costs a second attention call."""

T = TypeVar("T")
KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """The keys and values of the first tokens of several sequences, stored once."""

    length: int
    layers: dict[int, KeysAndValues] = field(default_factory=dict)
    """Keys and values by layer, each [KV heads, length, head dim]."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The states of a hybrid model's recurrent layers after the first `length` tokens of a sequence."""

    length: int
    states: dict[StateKey, Tensor] = field(default_factory=dict)
    """Each is [1, ...]. They are missing until a forward pass has computed them."""


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """A finished sequence in the prefix cache. Its first `start` tokens are stored in `prefix`."""

    ids: list[int]
    layers: dict[int, KeysAndValues]
    """Keys and values of the tokens from `start` on, by layer, each [KV heads, tokens, head dim]."""
    routed_experts: RoutedExperts | None
    prefix: SharedPrefix | None = None
    start: int = 0
    snapshots: list[Snapshot] = field(default_factory=list)


Source = int | CachedPrefix
"""Where keys and values can be copied from: the index of a slot, or an entry of the prefix cache."""


@dataclass(eq=False)
class Slot:
    """The state of one running sequence in the cache."""

    sequence: Sequence
    filled: int
    """How many of the sequence's tokens have their keys and values computed, here or in `source`."""
    source: Source | None
    """Where those tokens have yet to be copied from."""
    new: bool = True
    """Whether the sequence has yet to be prefilled."""
    prefix: SharedPrefix | None = None
    start: int = 0
    """How many of the sequence's tokens are in `prefix`. The slot itself stores the tokens that follow."""
    fills: list[SharedPrefix] = field(default_factory=list)
    """The shared prefixes that this slot's prefill must compute."""
    snapshots: list[Snapshot] = field(default_factory=list)
    """In a hybrid model, the points of this sequence from which others can continue."""


class KVCache:
    """Stores the keys and values of the running sequences within a memory budget.

    For each layer, all slots are contiguous in one block, so that decoding attends to all of them in place
    with one call. A slot holds only the tokens in the attention `window`, each at its `window.cache_index`.
    With `share`, slots that have a long prefix in common store it once, outside the block.
    """

    def __init__(self, budget_bytes: float, window: AttentionWindow, share: bool = False) -> None:
        self.window = window
        self.slots: list[Slot] = []
        self._layers: dict[int, KeysAndValues] = {}
        self._prefix_cache: deque[CachedPrefix] = deque()
        self._shape = (0, 0)
        self._budget_bytes, self._token_bytes = budget_bytes, 1
        self._share = share and window == FULL_ATTENTION

    def stored_length(self, length: int) -> int:
        """Return how many of a sequence's `length` tokens a slot stores."""
        return min(length, self.window.size)

    def fits(self, sequence: Sequence, following: Sequence | None = None) -> bool:
        """Return whether every slot could still grow to its full length if `sequence` were added.

        A sequence always fits an empty cache.
        """
        new = self._largest_slot(sequence)
        moved = self._plan_sharing(new, following)
        slots = [*self.slots, new]
        if moved and moved is not new:
            slots[slots.index(moved)] = replace(moved, prefix=new.prefix, start=new.start)
        return not self.slots or len(slots) * self._longest(slots) <= self._capacity(slots)

    @torch.inference_mode()
    def add(self, sequence: Sequence, following: Sequence | None = None) -> Slot:
        """Give the sequence a slot, which reuses the longest matching prefix, cached or running.

        `following` is the sequence that will be added next. Their common prefix is shared from the start.
        """
        slot = self._new_slot(sequence, following)
        moved = self._plan_sharing(slot, following)
        self.slots.append(slot)
        if slot.prefix and moved:
            self._move_to(slot.prefix, moved)
        return slot

    def remove(self, index: int) -> None:
        """Move a slot's sequence to the prefix cache. The last slot takes the freed index."""
        self._cache_prefix(index)
        last = self.slots.pop()
        if index < len(self.slots):
            self.slots[index], length = last, self.stored_length(last.filled - last.start)
            for pair in self._layers.values():
                for block in pair:
                    block[index, :, :length] = block[len(self.slots), :, :length]

    def stored(self, source: Source, layer: int, length: int) -> list[list[Tensor]]:
        """Return the keys and values of the first `length` tokens, each as parts to join on dimension 1."""
        if isinstance(source, CachedPrefix):
            owner: Slot | CachedPrefix = source
            unshared = list(source.layers[layer])
        else:
            owner, unshared = self.slots[source], [block[source] for block in self._layers[layer]]
        shared = min(owner.start, length)
        parts = [[tensor[:, : self.stored_length(length - shared)]] for tensor in unshared]
        if owner.prefix:
            for part, tensor in zip(parts, owner.prefix.layers[layer], strict=True):
                part.insert(0, tensor[:, :shared])
        return parts

    def store_routed_experts(self, experts: RoutedExperts) -> None:
        """Give each sequence its part of a forward pass's routed experts.

        Tokens that were copied from another sequence get the routed experts of that sequence.
        """
        start = 0
        for slot in self.slots:
            sequence, end = slot.sequence, start + len(slot.sequence.ids) - slot.filled
            if sequence.routed_experts is None:
                sequence.routed_experts = np.zeros((sequence.max_length, *experts.shape[1:]), experts.dtype)
            if (origin := slot.source) is not None:
                source = origin if isinstance(origin, CachedPrefix) else self.slots[origin].sequence
                assert source.routed_experts is not None
                sequence.routed_experts[: slot.filled] = source.routed_experts[: slot.filled]
            sequence.routed_experts[slot.filled : len(sequence.ids)] = experts[start:end]
            start = end

    def advance(self) -> None:
        """Record that a forward pass has computed every slot up to its last token."""
        for slot in self.slots:
            slot.filled, slot.source, slot.new, slot.fills = len(slot.sequence.ids), None, False, []

    def clear(self) -> None:
        self.slots, self._layers, self._shape = [], {}, (0, 0)
        self._prefix_cache.clear()

    def reserve(self) -> None:
        """Resize the blocks to fit the current slots, with spare room so that resizing is rare."""
        count = len(self.slots)
        length = self.stored_length(max(len(slot.sequence.ids) - slot.start for slot in self.slots))
        longest, capacity = self._longest(self.slots), self._capacity(self.slots)
        within_budget = math.prod(self._shape) <= max(capacity, count * longest)
        if count <= self._shape[0] and length <= self._shape[1] and within_budget:
            return
        spare_length = min(longest, math.ceil(length * GROWTH) + 64)
        spare_slots = max(self._shape[0], 1 << (count - 1).bit_length())
        self._shape = (spare_slots if spare_slots * spare_length <= capacity else count, spare_length)
        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = (self._resized(keys), self._resized(values))

    def layer(self, layer: int, key: Tensor, value: Tensor) -> KeysAndValues:
        """Return a layer's key and value blocks, each [slots, KV heads, capacity, head dim].

        The blocks are allocated on first use, with the heads, dtype and device of `key` and `value`.
        """
        if layer not in self._layers:
            self._layers[layer] = (self._resized(key[:0, :, :0]), self._resized(value[:0, :, :0]))
            blocks = [block for pair in self._layers.values() for block in pair]
            self._token_bytes = sum(block.nbytes for block in blocks) // math.prod(self._shape)
        return self._layers[layer]

    def views(self, count: int, length: int) -> dict[int, KeysAndValues]:
        """Return, for each layer, views of the first `length` tokens of the first `count` slots."""
        return {
            layer: (keys[:count, :, :length], values[:count, :, :length])
            for layer, (keys, values) in self._layers.items()
        }

    def _largest_slot(self, sequence: Sequence) -> Slot:
        """Return a slot that takes as much memory as any that `_new_slot` could give the sequence."""
        return Slot(sequence, 0, None)

    def _new_slot(self, sequence: Sequence, following: Sequence | None) -> Slot:
        return Slot(sequence, *self._longest_match(sequence.ids, self._sources()))

    def _sources(self) -> list[tuple[list[int], Source]]:
        """Return everything that keys and values can be copied from, each with its tokens."""
        sources: list[tuple[list[int], Source]] = [(cached.ids, cached) for cached in self._prefix_cache]
        return sources + [(slot.sequence.ids, index) for index, slot in enumerate(self.slots)]

    def _longest_match(self, ids: list[int], candidates: list[tuple[list[int], T]]) -> tuple[int, T | None]:
        """Return how many tokens of `ids` the best candidate can supply, and that candidate.

        The longest common prefix is always with a neighbor of `ids` in sorted order.
        """
        below = max((pair for pair in candidates if pair[0] <= ids), key=lambda pair: pair[0], default=None)
        above = min((pair for pair in candidates if pair[0] > ids), key=lambda pair: pair[0], default=None)
        matches = [(self._reusable(ids, pair[0]), pair[1]) for pair in (below, above) if pair]
        return max(matches, key=lambda match: match[0]) if matches else (0, None)

    def _plan_sharing(self, new: Slot, following: Sequence | None) -> Slot | None:
        """Set a new slot's `prefix` and `start`. If that prefix is new, return the slot that supplies it."""
        if not self._share:
            return None
        ids, origin = new.sequence.ids, None
        common, nearest = self._longest_match(ids, [(slot.sequence.ids, slot) for slot in self.slots])
        if nearest and (common := min(common, len(nearest.sequence.ids) - 1)) >= MIN_SHARED_TOKENS:
            if common - nearest.start < MIN_SHARED_TOKENS:
                new.prefix, new.start = nearest.prefix, min(common, nearest.start)
            else:
                new.prefix, new.start, origin = SharedPrefix(common), common, nearest
        if following and (ahead := self._reusable(ids, following.ids)) - new.start >= MIN_SHARED_TOKENS:
            new.prefix, new.start, origin = SharedPrefix(ahead), ahead, new
        return origin

    def _move_to(self, prefix: SharedPrefix, slot: Slot) -> None:
        """Move a slot's first tokens out of the block, into a new shared prefix."""
        if slot.new:
            slot.fills.append(prefix)
        else:
            index, rest = self.slots.index(slot), slice(prefix.length - slot.start, slot.filled - slot.start)
            for layer, pair in self._layers.items():
                keys, values = (torch.cat(parts, dim=1) for parts in self.stored(index, layer, prefix.length))
                prefix.layers[layer] = (keys, values)
                for block in pair:
                    block[index, :, : slot.filled - prefix.length] = block[index, :, rest].clone()
        slot.prefix, slot.start = prefix, prefix.length

    def _longest(self, slots: list[Slot]) -> int:
        """Return the most tokens that any of these slots may come to store in the block."""
        return self.stored_length(max(slot.sequence.max_length - slot.start for slot in slots))

    def _capacity(self, slots: list[Slot]) -> float:
        """Return how many tokens the block may hold, after subtracting what these slots keep outside it."""
        return self._tokens(1 - PREFIX_CACHE_FRACTION) - self._outside_tokens(slots)

    def _reusable(self, ids: list[int], source: list[int]) -> int:
        """Return how many leading tokens of `ids` can be copied from the sequence `source`."""
        # The last token is always computed, because its logits are needed.
        shared = min(shared_length(ids, source), len(ids) - 1)
        overwritten = len(source) > max(self.window.size, shared + 1)
        return min(shared, self.window.sinks) if overwritten else shared

    def _resized(self, block: Tensor) -> Tensor:
        # The padding must be zeros, because a NaN there would reach the attention output despite the mask.
        resized = block.new_zeros(self._shape[0], block.shape[1], self._shape[1], block.shape[3])
        count, length = min(block.shape[0], self._shape[0]), min(block.shape[2], self._shape[1])
        resized[:count, :, :length] = block[:count, :, :length]
        return resized

    def _cache_prefix(self, index: int) -> None:
        """Copy a slot into the prefix cache, and evict the oldest entries until the rest fit."""
        slot, capacity = self.slots[index], self._tokens(PREFIX_CACHE_FRACTION)
        if (length := self.stored_length(slot.filled - slot.start)) + self._outside_tokens([slot]) > capacity:
            return
        layers = {
            layer: (keys[index, :, :length].clone(), values[index, :, :length].clone())
            for layer, (keys, values) in self._layers.items()
        }
        sequence = slot.sequence
        experts = None if sequence.routed_experts is None else sequence.routed_experts[: slot.filled].copy()
        cached = CachedPrefix(
            sequence.ids[: slot.filled],
            layers,
            experts,
            slot.prefix,
            slot.start,
            self._final_snapshots(index),
        )
        self._prefix_cache.append(cached)
        while len(self._prefix_cache) > MAX_CACHED_PREFIXES or self._cached_tokens() > capacity:
            self._prefix_cache.popleft()

    def _final_snapshots(self, index: int) -> list[Snapshot]:
        """Return the snapshots that a finished slot takes to the prefix cache."""
        return []

    def _cached_tokens(self) -> float:
        unshared = sum(self.stored_length(len(cached.ids) - cached.start) for cached in self._prefix_cache)
        return unshared + self._outside_tokens(self._prefix_cache)

    def _tokens(self, fraction: float) -> float:
        return self._budget_bytes * fraction / self._token_bytes

    def _outside_tokens(self, owners: Collection[Slot | CachedPrefix]) -> float:
        """Return the memory, in tokens, that the owners need besides their own keys and values."""
        return sum(prefix.length for prefix in {owner.prefix for owner in owners} if prefix)
