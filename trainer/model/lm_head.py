"""The LM head, applied only at the trained tokens and to one slice of them at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from modellib.architectures.softmax import soft_capped
from modellib.onednn import can_prepack
from trainer.model.cpu_lm_head import blockwise_logprobs_and_entropy

HEAD_SLICE = {"cpu": 256, "cuda": 2048}
"""How many tokens have their logits in memory at once, by device type."""


class ChunkedLMHead:
    """Turns hidden states into log-probabilities without materializing [tokens, vocabulary] logits."""

    def __init__(self, model: Any, sharded: bool = False) -> None:
        self._sharded = sharded
        self._model, self._config = model, model.config.get_text_config()
        multiplier = getattr(self._config, "logit_scale", None) or 1
        divisor = getattr(self._config, "logits_scaling", None) or 1
        self._scale = multiplier / divisor
        self._cap = getattr(self._config, "final_logit_softcapping", None)
        self._slice = self._compute_slice

    def compile(self) -> None:
        self._slice = torch.compile(self._compute_slice)

    def logprobs_and_entropy(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        """Return [tokens, 2]: log-probabilities and entropies. The backward pass recomputes the logits."""
        if len(hidden) and self._is_blockwise(head := self._model.get_output_embeddings()):
            scaled = hidden * (self._scale / temperatures[:, None])
            return blockwise_logprobs_and_entropy(scaled, head.weight, targets)
        columns = (column.split(HEAD_SLICE[hidden.device.type]) for column in (hidden, targets, temperatures))
        slices = zip(*columns, strict=True)
        return torch.cat([checkpoint(self._slice, *part, use_reentrant=False) for part in slices])

    @torch.no_grad()
    def incompatibility(self) -> str | None:
        """Return why this class cannot reproduce the model's logits, or `None` if a probe shows it can."""
        tokens = torch.arange(10, 14, device=self._model.device)[None]
        hidden = getattr(self._model.base_model(tokens, use_cache=False), "last_hidden_state", None)
        expected = self._model(tokens, use_cache=False).logits
        if hidden is None or not torch.allclose(self._logits(hidden), expected, rtol=1e-4, atol=1e-5):
            return "its logits are not a plain projection of its last hidden state"
        return None

    def _is_blockwise(self, head: Any) -> bool:
        """Return whether the head is only an unsharded fp32 matrix on a CPU, as the fused head needs."""
        plain = not self._sharded and can_prepack(head) and head.bias is None and not self._cap
        return plain and not torch.is_autocast_enabled("cpu")

    def _compute_slice(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        return logprobs_and_entropy(self._logits(hidden), targets, temperatures)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.get_output_embeddings()(hidden)
        return soft_capped(logits if self._scale == 1 else logits * self._scale, self._cap)


def logprobs_and_entropy(logits: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
    """Return [tokens, 2] in fp32: each target's log-probability, and the entropy, which has no gradient."""
    logprobs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    picked = logprobs.gather(1, targets[:, None])[:, 0]
    detached = logprobs.detach()
    return torch.stack([picked, -detached.exp().mul_(detached).sum(-1)], dim=1)
