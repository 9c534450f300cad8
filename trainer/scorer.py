"""The log-probabilities of the trained tokens: by the prefix tree, or by padded rows."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from modellib.attention import enable_layouts
from modellib.routing import FREE, Routers
from trainer.attention import layout_for
from trainer.rows import Row
from trainer.tree import build_tree, tree_passes

log = logging.getLogger("distaff")

HEAD_SLICE = {"cpu": 256, "cuda": 2048}
"""Tokens whose logits exist at one time."""


class Scorer:
    """`dtype` is the precision of the model's arithmetic, whatever that of its weights."""

    def __init__(
        self, model: Any, dtype: torch.dtype, prefix_tree: bool, routers: Routers | None = None
    ) -> None:
        """With `routers`, the routes that rows have are replayed."""
        self.model, self._dtype, self._routers = model, dtype, routers
        self.uses_tree = prefix_tree
        if prefix_tree and (reason := self._head_fault() or enable_layouts(model)):
            log.warning("training on padded rows, as this model cannot use the prefix tree: %s", reason)
            self.uses_tree = False

    def passes(self, rows: list[Row], budget: int) -> list[list[Row]]:
        """Split rows into micro-batches of at most `budget` computed tokens."""
        if self.uses_tree:
            return tree_passes(rows, budget)
        passes: list[list[Row]] = []
        for row in sorted(rows, key=lambda row: -len(row.inputs)):
            if not passes or (len(passes[-1]) + 1) * len(passes[-1][0].inputs) > budget:
                passes.append([])
            passes[-1].append(row)
        return passes

    def logprobs(self, rows: list[Row]) -> Tensor:
        """[trained tokens] in fp32, row after row, at each row's sampling temperature."""
        with torch.autocast(self.model.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._by_tree(rows) if self.uses_tree else self._by_rows(rows)

    def _by_rows(self, rows: list[Row]) -> Tensor:
        inputs = [torch.tensor(row.inputs, device=self.model.device) for row in rows]
        mask = pad_sequence([torch.ones_like(ids) for ids in inputs], batch_first=True)
        width = mask.shape[1]
        with self._replaying(
            rows, [np.arange(width) + width * row for row in range(len(rows))], mask.numel()
        ):
            logits = self.model(
                pad_sequence(inputs, batch_first=True), attention_mask=mask, use_cache=False
            ).logits
        owners = np.repeat(np.arange(len(rows)), [len(row.places) for row in rows])
        places = np.concatenate([row.places for row in rows])
        targets = self._tensor(np.concatenate([row.targets for row in rows]))
        temperatures = self._tensor(np.array([row.temperature for row in rows], dtype=np.float32)[owners])
        return _pick(logits[self._tensor(owners), self._tensor(places)], targets, temperatures)

    def _by_tree(self, rows: list[Row]) -> Tensor:
        tree = build_tree(rows)
        layout = layout_for(tree, self.model.device)
        with self._replaying(rows, tree.paths, len(layout.tokens)):
            hidden = self.model.base_model(
                layout.tokens[None], position_ids=layout.depths[None], use_cache=False, layout=layout
            ).last_hidden_state[0]
        # A token is predicted from its parent, which need not be the node before it in the layout.
        wanted = [
            np.stack([path[row.places], row.targets, np.full(len(row.places), row.temperature)], axis=1)
            for row, path in zip(rows, tree.paths, strict=True)
        ]
        distinct, inverse = np.unique(np.concatenate(wanted), axis=0, return_inverse=True)
        parents, targets, temperatures = self._tensor(distinct).unbind(1)
        columns = hidden[parents.long()], targets.long(), temperatures.float()
        slices = zip(*(column.split(HEAD_SLICE[hidden.device.type]) for column in columns), strict=True)
        # Each slice is computed again in the backward pass, so no tokens x vocabulary matrix is kept.
        values = [checkpoint(self._head_slice, *part, use_reentrant=False) for part in slices]
        return torch.cat(values)[self._tensor(inverse.reshape(-1))]

    def _replaying(
        self, rows: list[Row], paths: list[NDArray[np.int64]], count: int
    ) -> AbstractContextManager[None]:
        """`paths` says where each row's inputs lie among the `count` tokens of the pass."""
        if self._routers is None:
            return nullcontext()
        shape = self._routers.shape
        forced = np.full((count, shape.layers, shape.per_token), FREE, dtype=np.int32)
        for row, path in zip(rows, paths, strict=True):
            if row.routes is not None:
                forced[path[: len(row.routes)]] = row.routes
        return self._routers.forcing(self._tensor(forced))

    def _head_slice(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        return _pick(self._head(hidden), targets, temperatures)

    def _head(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden)
        config = self.model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return logits if scale == 1 else logits * scale

    @torch.no_grad()
    def _head_fault(self) -> str | None:
        """The tree runs the output head apart from the model, so the two must be seen to agree."""
        if getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            return "its logits have a soft cap"
        tokens = torch.arange(10, 14, device=self.model.device)[None]
        hidden = getattr(self.model.base_model(tokens, use_cache=False), "last_hidden_state", None)
        expected = self.model(tokens, use_cache=False).logits
        if hidden is None or not torch.allclose(self._head(hidden), expected, rtol=1e-4, atol=1e-5):
            return "its logits are not a plain projection of its last hidden state"
        return None

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.model.device)


def _pick(logits: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
    return (logits.float() / temperatures[:, None]).log_softmax(-1).gather(1, targets[:, None])[:, 0]
