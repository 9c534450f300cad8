"""The cache of a hybrid model: keys and values for attention layers, and states for recurrent layers."""

from collections.abc import Collection

from torch import Tensor

from modellib.architectures.recurrent_layers import StateKey
from modellib.attention_window import AttentionWindow
from server.inference.cache import CachedPrefix, KVCache, Slot, Snapshot, Source
from server.inference.sequence import Sequence

MIN_SAVED_TOKENS = 32
"""A fork gets a snapshot only if the one before it is this many tokens earlier, because states are large."""
NEW_SNAPSHOTS = 3
"""The most snapshots that a new sequence adds: one for its prompt, and two for forks."""


class HybridCache(KVCache):
    """A KV cache that also holds each slot's recurrent states, within the same budget.

    A state cannot be cut back to an earlier token, so a prefix is reused only up to a snapshot. Snapshots are
    taken where later sequences are likely to start:

    - before the last token of a prompt, for the other members of its group;
    - where a new sequence forks from an earlier one or from the next one, as after a system prompt;
    - at the end of a completion, for the next turn of its conversation.
    """

    def __init__(self, budget_bytes: float, window: AttentionWindow, share: bool = False) -> None:
        super().__init__(budget_bytes, window, share)
        self.states: dict[StateKey, Tensor] = {}
        """The states of the slots that have been prefilled, each [slots, ...]."""
        self._state_bytes: dict[StateKey, int] = {}

    def store_states(self, key: StateKey, states: Tensor) -> None:
        """Replace one state of all slots. The cache learns the size of a state from this."""
        self.states[key], self._state_bytes[key] = states, states[0].nbytes

    def remove(self, index: int) -> None:
        super().remove(index)
        for key, states in self.states.items():
            states[index] = states[-1]
            self.states[key] = states[:-1]

    def clear(self) -> None:
        super().clear()
        self.states = {}

    def _largest_slot(self, sequence: Sequence) -> Slot:
        # It also keeps the snapshot that it starts from, which may be in the prefix cache so far.
        return Slot(sequence, 0, None, snapshots=[Snapshot(0) for _ in range(NEW_SNAPSHOTS + 1)])

    def _new_slot(self, sequence: Sequence, following: Sequence | None) -> Slot:
        fork, nearest = self._longest_match(sequence.ids, self._sources())
        if isinstance(nearest, int) and self.slots[nearest].new:
            _plan_snapshot(self.slots[nearest], fork, MIN_SAVED_TOKENS)
        slot = self._from_latest_snapshot(sequence)
        _plan_snapshot(slot, sequence.prompt_length - 1, 1)
        _plan_snapshot(slot, fork, MIN_SAVED_TOKENS)
        if following:
            _plan_snapshot(slot, self._reusable(following.ids, sequence.ids), MIN_SAVED_TOKENS)
        return slot

    def _from_latest_snapshot(self, sequence: Sequence) -> Slot:
        """Return a slot that starts from the longest prefix with both a snapshot and keys and values."""
        ids = sequence.ids
        candidates = [
            (snapshot, tokens, source)
            for tokens, source in self._sources()
            for snapshot in self._owner(source).snapshots
            if snapshot.length < len(ids) and tokens[snapshot.length - 1] == ids[snapshot.length - 1]
        ]
        for snapshot, tokens, source in sorted(candidates, key=lambda candidate: -candidate[0].length):
            if self._reusable(ids[: snapshot.length + 1], tokens) == snapshot.length:
                return Slot(sequence, snapshot.length, source, snapshots=[snapshot])
        return Slot(sequence, 0, None)

    def _owner(self, source: Source) -> Slot | CachedPrefix:
        return source if isinstance(source, CachedPrefix) else self.slots[source]

    def _final_snapshots(self, index: int) -> list[Snapshot]:
        slot = self.slots[index]
        final = {key: states[index, None].clone() for key, states in self.states.items()}
        return [*slot.snapshots, Snapshot(slot.filled, final)]

    def _outside_tokens(self, owners: Collection[Slot | CachedPrefix]) -> float:
        snapshots = {snapshot for owner in owners for snapshot in owner.snapshots}
        count = len(snapshots) + sum(isinstance(owner, Slot) for owner in owners)
        return super()._outside_tokens(owners) + count * sum(self._state_bytes.values()) / self._token_bytes


def _plan_snapshot(slot: Slot, length: int, min_saved: int) -> None:
    """Have a new slot's prefill take a snapshot, if starting there would save at least `min_saved` tokens."""
    previous = max((snapshot.length for snapshot in slot.snapshots if snapshot.length <= length), default=0)
    if slot.filled < length and length - previous >= min_saved:
        slot.snapshots.append(Snapshot(length))
        slot.snapshots.sort(key=lambda snapshot: snapshot.length)
