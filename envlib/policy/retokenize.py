"""Turning a finished chat into a training sequence, for hooks that do not record the sampled ids."""

from collections.abc import Sequence
from typing import Any

from envlib.runtime.pretrained import encode, render_chat
from envlib.types.episode import NO_LOSS


def tokenize_for_trainer(
    tokenizer: Any,
    chat: Sequence[Any],
    include_messages: bool = False,
    train_on_all_assistant_turns: bool = False,
    finish_reason: str = "",
) -> dict[str, Any]:
    """Tokenize a finished chat, and return a dict with its `tokens` and `masks`.

    The text is tokenized again, so the ids may differ from those that were sampled. `rollout` trains on the
    sampled ids themselves, so prefer it in new code.

    Args:
        tokenizer: The model's tokenizer.
        chat: The messages, ending with the assistant's completion.
        include_messages: Whether the result also has the `messages`.
        train_on_all_assistant_turns: Whether to train on every assistant message, instead of the last only.
        finish_reason: Pass "length" for a truncated completion, so that the end-of-sequence token that the
            template adds is not trained.
    """
    messages = list(chat)

    def ids(count: int, as_prompt: bool) -> list[int]:
        return encode(tokenizer, render_chat(tokenizer, messages[:count], add_generation_prompt=as_prompt))

    tokens = ids(len(messages), False)
    masks = [NO_LOSS] * len(tokens)
    assistant_turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index in assistant_turns if train_on_all_assistant_turns else [len(messages) - 1]:
        start, prefix = len(ids(index, True)), ids(index + 1, False)
        if prefix != tokens[: len(prefix)]:
            raise ValueError("this chat template rewrites earlier turns, so only the last can be trained")
        masks[start : len(prefix)] = prefix[start:]
    if finish_reason == "length" and tokenizer.eos_token_id in masks:
        # The template ends the turn, but the model did not, so that ending must not be trained.
        end = len(tokens) - 1 - tokens[::-1].index(tokenizer.eos_token_id)
        tokens, masks = tokens[:end], masks[:end]
    return {"tokens": tokens, "masks": masks} | ({"messages": messages} if include_messages else {})
