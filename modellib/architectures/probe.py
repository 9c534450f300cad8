"""The start-up probe, which checks that packing sequences into one row does not change a model's results.

The row is a small prefix tree: a prefix, a first branch, and a second branch. The second branch must have the
logits that the unmodified model gives it alone, and nothing from the first branch may reach it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modellib.architectures.recurrences import Recurrence
from modellib.architectures.recurrent_layers import StateKey, has_recurrent_layers
from modellib.moe_routers import is_moe

PREFIX, FIRST, SECOND = [0, 1, 2], [3, 4], [5, 6, 7]
POSITIONS = (0, 1, 2, 3, 4, 3, 4, 5)


class PackingProbe:
    """Runs the probe's row through a model, and is the attention and recurrent backend for that row.

    Create it while the model still has its own attention. `attend` is causal attention for one sequence.
    """

    def __init__(self, model: Any, attend: Callable[..., Tensor]) -> None:
        self._model, self._attend = model, attend
        self._tokens = torch.arange(10, 18, device=model.device)[None]
        alone = model(self._tokens[:, PREFIX + SECOND], use_cache=False).logits
        self._expected = alone[0, len(PREFIX) :].float()
        self._calls: set[int | StateKey] = set()
        self.found_recurrence = False

    def failure(self) -> str | None:
        """Return what goes wrong in a packed row, as a clause about the model, or `None` if nothing does."""
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.2
        logits = self._second_branch(self._tokens)
        if not _is_close(logits, self._expected, tolerance):
            return "packed sequences give other results than separate ones"
        # A leak may be too weak for that tolerance, or pass through a gate that is still closed. So the first
        # branch gets other tokens, with NaN as their embeddings, which shows in whatever reads them.
        other_tokens = self._tokens.clone()
        other_tokens[:, FIRST] += 20
        with self._model.get_input_embeddings().register_forward_hook(_poison_first_branch):
            poisoned = self._second_branch(other_tokens)
        # Only experts round differently then, because they multiply other batches of tokens.
        experts = is_moe(self._model) or any("expert" in name for name, _ in self._model.named_modules())
        if not _is_close(poisoned, logits, tolerance if experts else 1e-6):
            return "state leaks from one packed sequence into the next"
        return None

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """Each part sees only its own path, because a mask would not hide NaN."""
        self._count(layer)
        outputs = [
            self._attend(query[:, :, part], key[:, :, path], value[:, :, path], *args, **options)
            for part, path in [(PREFIX, PREFIX), (FIRST, PREFIX + FIRST), (SECOND, PREFIX + SECOND)]
        ]
        return torch.cat(outputs, dim=2)

    def run(self, key: StateKey, recurrence: Recurrence) -> Tensor:
        """The last token is decoded from the state, as in the inference server."""
        self._count(key)
        self.found_recurrence, inputs = True, recurrence.inputs
        prefix, fork = recurrence.scan([part[:, PREFIX] for part in inputs], None)
        first, _ = recurrence.scan([part[:, FIRST] for part in inputs], fork)
        second, state = recurrence.scan([part[:, SECOND[:-1]] for part in inputs], fork)
        last = recurrence.step([part[:, -1] for part in inputs], state.clone())
        return torch.cat([prefix, first, second, last[:, None]], dim=1)

    def _count(self, call: int | StateKey) -> None:
        """Caches and chunks store keys, values and states by layer, so each layer may have one set."""
        if call in self._calls:
            raise NotImplementedError("one of its layers runs more than once in a forward pass")
        self._calls.add(call)

    def _second_branch(self, tokens: Tensor) -> Tensor:
        self._calls.clear()
        options = {"recurrent_backend": self} if has_recurrent_layers(self._model) else {}
        positions = torch.tensor([POSITIONS], device=tokens.device)
        output = self._model(
            tokens, position_ids=positions, use_cache=False, attention_backend=self, **options
        )
        return output.logits[0, SECOND].float()


def _poison_first_branch(embedding: Any, inputs: Any, output: Tensor) -> Tensor:
    poisoned = output.clone()
    poisoned[:, FIRST] = torch.nan
    return poisoned


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
