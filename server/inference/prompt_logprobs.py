"""The log-probabilities of a prompt's own tokens, for `echo`."""

from typing import Any

import torch
from torch import Tensor

from modellib.architectures.recurrent_layers import OneSequence, has_recurrent_layers
from modellib.architectures.softmax import Softmax
from modellib.attention import Scale, attend_last
from modellib.attention_window import AttentionWindow
from modellib.loading import vocab_size
from modellib.scoring import logprobs_at
from server.inference.sampling import top_logprobs
from server.inference.sequence import Token

MAX_LOGITS = 1 << 27
"""The most logits in memory at once. A prompt that has more takes several forward passes."""


class _OneSequence:
    """The attention backend for a single sequence without a KV cache."""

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
        return attend_last(query, key, value, scale, window, softmax)


def compute_prompt_logprobs(
    model: Any, ids: list[int], alternatives: int, packed: bool, temperature: float = 1.0
) -> list[Token]:
    """Return the log-probability of every token after the first.

    `packed` says that the model uses packed attention, and so needs an attention backend.
    """
    options: dict[str, Any] = {"attention_backend": _OneSequence()} if packed else {}
    if has_recurrent_layers(model):
        options["recurrent_backend"] = OneSequence()
    stride = max(1, MAX_LOGITS // vocab_size(model))
    tokens = []
    for start in range(0, len(ids) - 1, stride):
        end = min(start + stride, len(ids) - 1)
        inputs = torch.tensor([ids[:end]], device=model.device)
        logprobs = logprobs_at(model, inputs, [*range(start, end)], **options)
        if temperature != 1:
            logprobs = (logprobs / temperature).log_softmax(-1)
        targets = ids[start + 1 : end + 1]
        values = logprobs[range(end - start), targets]
        if not values.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        results = zip(targets, values.tolist(), logprobs, strict=True)
        tokens += [Token(token, value, top_logprobs(row, alternatives)) for token, value, row in results]
    return tokens
