"""Log-probabilities of given tokens, with the output head only at the places that are asked for."""

from typing import Any

import torch
from torch import Tensor


@torch.inference_mode()
def continuation_logprobs(model: Any, texts: list[tuple[list[int], list[int]]]) -> list[list[float]]:
    """For each context and continuation, a value for every token of the continuation, the first too."""
    inputs = [context + continuation[:-1] for context, continuation in texts]
    width = max(map(len, inputs))
    # Padding on the right needs no mask: a causal model never looks there.
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in inputs], device=model.device)
    places = [
        row * width + place
        for row, (context, _) in enumerate(texts)
        for place in range(len(context) - 1, len(inputs[row]))
    ]
    targets = torch.tensor(
        [token for _, continuation in texts for token in continuation], device=model.device
    )
    values = logprobs_at(model, padded, places).gather(1, targets[:, None])[:, 0]
    return [part.tolist() for part in values.split([len(continuation) for _, continuation in texts])]


def logprobs_at(model: Any, ids: Tensor, places: list[int], **options: Any) -> Tensor:
    """[places, vocabulary]: what follows at these places of the flattened [rows, width]."""

    def select(head: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].flatten(0, 1)[None, places]

    # A hook, so that whatever the model does to its logits after the head still happens.
    with model.get_output_embeddings().register_forward_pre_hook(select):
        return model(ids, use_cache=False, **options).logits[0].float().log_softmax(-1)
