"""Computes the recurrent layers of one forward pass from the states in the cache."""

import torch
from torch import Tensor

from modellib.architectures.recurrences import Recurrence
from modellib.architectures.recurrent_layers import StateKey
from server.inference.recurrent.cache import HybridCache


class CacheRecurrence:
    """The recurrent backend for a forward pass that may mix decoding and prefill.

    The decoding slots come first, and take one step together. Each new slot is then scanned from the snapshot
    that it starts from, with a stop at each snapshot that it has to take.
    """

    def __init__(self, cache: HybridCache) -> None:
        self._cache, self._running = cache, sum(not slot.new for slot in cache.slots)

    def run(self, key: StateKey, recurrence: Recurrence) -> Tensor:
        start, outputs, states = self._running, [], []
        if self._running:
            states.append(self._cache.states[key])
            outputs.append(recurrence.step([part[0, :start] for part in recurrence.inputs], states[0])[None])
        if self._running == len(self._cache.slots):
            return outputs[0]
        for slot in self._cache.slots[self._running :]:
            snapshots = {snapshot.length: snapshot for snapshot in slot.snapshots}
            # The slot that takes this snapshot came earlier in this loop, or in an earlier forward pass.
            position, state = slot.filled, snapshots[slot.filled].states[key] if slot.filled else None
            for stop in sorted({*snapshots, len(slot.sequence.ids)} - {slot.filled}):
                end = start + stop - position
                output, state = _advance(recurrence, slice(start, end), state)
                if stop in snapshots:
                    snapshots[stop].states[key] = state.clone()  # it may be a view of something much larger
                outputs.append(output)
                position, start = stop, end
            assert state is not None
            states.append(state)
        self._cache.store_states(key, torch.cat(states))
        return torch.cat(outputs, dim=1)


def _advance(recurrence: Recurrence, tokens: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output for a run of tokens, and the state after it. The given state is not modified."""
    if state is None or tokens.stop - tokens.start > 1:
        return recurrence.scan([part[:, tokens] for part in recurrence.inputs], state)
    state = state.clone()  # a scan would pad this one token to a whole chunk
    return recurrence.step([part[:, tokens.start] for part in recurrence.inputs], state)[:, None], state
