"""Turning a finished chat into a training sequence, for hooks that do not record the sampled ids."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from envlib.runtime.control_tokens import control_tokens
from envlib.runtime.pretrained import decode, encode, render_chat
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import NO_LOSS
from envlib.types.prefixes import shared_length

_ANY_REPLY = "TheReplyOfThisTurn"
_THINKING_TAG = re.compile(r"</?think>")
_OPEN_THINKING = re.compile(r"<think>\s*\Z")
_STRUCTURED_FIELDS = ("tool_calls", "reasoning_content", "reasoning", "thinking")


class _Turn(NamedTuple):
    """An assistant's turn as text: what the model read, what it wrote, and how the template ends the turn."""

    prompt: str
    reply: str
    ending: str


def tokenize_for_trainer(
    tokenizer: Any,
    chat: Sequence[Any],
    include_messages: bool = False,
    train_on_all_assistant_turns: bool = False,
    finish_reason: str = "",
    chat_template_kwargs: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Tokenize a finished chat, and return a dict with its `tokens` and `masks`.

    The last reply is trained as it was written, after the prompt that it was sampled from, even if the chat
    template would rewrite its reasoning. The text is tokenized again, so the ids may differ from those that
    were sampled. `rollout` trains on the sampled ids themselves, so prefer it in new code.

    Args:
        tokenizer: The model's tokenizer.
        chat: The messages, ending with the assistant's completion.
        include_messages: Whether the result also has the `messages`.
        train_on_all_assistant_turns: Whether to train on every assistant message, instead of the last only.
        finish_reason: Pass "length" for a truncated completion, so that the end of the turn, which the
            template adds, is not trained.
        chat_template_kwargs: The template's options when the chat was sampled, such as `enable_thinking`.

    Raises:
        ValueError: If the template rewrites a turn that is to be trained, and no sequence can hold it.
    """
    messages, options = well_formed(list(chat)), chat_template_kwargs or {}
    if messages[-1]["role"] == "assistant":
        prompt, reply, ending = _last_turn(tokenizer, messages, options)
        tokens, start = _join(tokenizer, prompt, reply if finish_reason == "length" else reply + ending)
    else:
        tokens = encode(tokenizer, _render(tokenizer, messages, options, as_prompt=False))
        start = len(tokens)
        if not train_on_all_assistant_turns:  # Atropos trains the last message, whatever its role
            start = len(encode(tokenizer, _render(tokenizer, messages[:-1], options, as_prompt=True)))
    masks = [NO_LOSS] * min(start, len(tokens)) + tokens[start:]
    for index, message in enumerate(messages[:-1] if train_on_all_assistant_turns else []):
        if message["role"] == "assistant":
            span = _earlier_turn(tokenizer, messages[: index + 1], options, tokens)
            masks[span] = tokens[span]
    return {"tokens": tokens, "masks": masks} | ({"messages": messages} if include_messages else {})


def _last_turn(tokenizer: Any, messages: list[Any], options: dict[str, Any]) -> _Turn:
    """Split a chat at its last message, which is the assistant's."""
    prompt = _render(tokenizer, messages[:-1], options, as_prompt=True)
    header, ending = _frame(tokenizer, messages, options, prompt)
    reply = messages[-1].get("content")
    if not isinstance(reply, str) or any(map(messages[-1].get, _STRUCTURED_FIELDS)):
        text = _render(tokenizer, messages, options, as_prompt=False)
        prompt += header if header.strip() and text.startswith(prompt + header) else ""
        return _structured_turn(text, prompt, reply, ending)
    control = control_tokens(tokenizer)
    opening = control.pattern.match(header)
    if opening and opening[0] in control.delimiters and reply.startswith(opening[0]):
        return _Turn(prompt, reply, ending)  # the model writes its own headers, as gpt-oss does
    reply = control.as_reply(reply)
    if opened := _OPEN_THINKING.search(prompt):
        repeated = next(tag for tag in (opened[0], "<think>", "") if reply.startswith(tag))
        return _Turn(prompt, reply[len(repeated) :], ending)
    if header.isspace():  # the space is part of the reply's first token
        return _Turn(prompt, reply if reply.startswith(header) else header + reply, ending)
    # A reply with no reasoning follows the template's empty block, as it does when thinking is turned off.
    thinks = _THINKING_TAG.search(reply) or options.get("enable_thinking")
    return _Turn(prompt if thinks else prompt + header, reply, ending)


def _frame(tokenizer: Any, messages: list[Any], options: dict[str, Any], prompt: str) -> tuple[str, str]:
    """Return what the template writes between the prompt and a plain last reply, and what it writes after."""
    in_parts = isinstance(messages[-1].get("content"), list)
    reply = {
        "role": "assistant",
        "content": [{"type": "text", "text": _ANY_REPLY}] if in_parts else _ANY_REPLY,
    }
    text = _render(tokenizer, [*messages[:-1], reply], options, as_prompt=False)
    before, found, ending = text.rpartition(_ANY_REPLY)
    if not found:
        raise ValueError(
            "this chat template drops the reply. Check whether it takes a text or a list of parts"
        )
    return before[len(prompt) :] if before.startswith(prompt) else "", ending


def _structured_turn(text: str, prompt: str, content: Any, ending: str) -> _Turn:
    """Split the text of a chat whose last message has parts or fields that only the template can write."""
    words = _THINKING_TAG.sub(" ", content).split() if isinstance(content, str) else []
    end = len(text.removesuffix(ending))
    reply = text[len(prompt) : end]
    if not text.startswith(prompt) or not all(word in reply for word in set(words)):
        raise ValueError(
            "this chat template rewrites the reply or its prompt. Pass the reply as one text in `content`"
        )
    return _Turn(prompt, reply, text[end:])


def _earlier_turn(tokenizer: Any, messages: list[Any], options: dict[str, Any], tokens: list[int]) -> slice:
    """Return where the last of these messages is in `tokens`, which hold a longer chat."""
    prompt, reply, ending = _last_turn(tokenizer, messages, options)
    trimmed = reply[len(reply) - len(reply.lstrip()) : len(reply.rstrip())]
    for text in (reply, reply[: len(reply.rstrip())], trimmed):  # many templates trim a message
        ids = encode(tokenizer, prompt + text + ending)
        if ids == tokens[: len(ids)]:
            return slice(shared_length(encode(tokenizer, prompt), ids), len(ids))
    raise ValueError("this chat template rewrites earlier turns, so only the last can be trained")


def _join(tokenizer: Any, prompt: str, reply: str) -> tuple[list[int], int]:
    """Return the ids of a prompt and its reply, and the index at which the reply starts."""
    prompt_ids, ids = encode(tokenizer, prompt), encode(tokenizer, prompt + reply)
    if (start := shared_length(prompt_ids, ids)) < len(prompt_ids):
        # A token spans the boundary, which no sampled token can. SentencePiece may not allow a split there.
        separate = prompt_ids + encode(tokenizer, reply)
        if decode(tokenizer, separate) == decode(tokenizer, ids):
            return separate, len(prompt_ids)
    return ids, start


def _render(tokenizer: Any, messages: list[Any], options: dict[str, Any], as_prompt: bool) -> str:
    return render_chat(tokenizer, messages, **options | {"add_generation_prompt": as_prompt})
