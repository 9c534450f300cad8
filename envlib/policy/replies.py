"""Remembering which control tokens in an episode's replies were sampled, and which were only spelt out."""

import itertools
from collections.abc import Sequence
from typing import Any

from envlib.runtime.control_tokens import MarkedText, control_tokens
from envlib.runtime.pretrained import decode
from envlib.types.episode import Completion, Message


class ReplyHistory:
    """Lets a reply return in a later prompt with the control tokens that it was sampled with.

    The text of a reply is the same whether the model sampled a control token or spelt it from ordinary
    tokens. A later prompt extends the training sequence only if it makes the same choice.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._spelt: dict[str, list[bool]] = {}
        """For the stripped text of a reply, whether each of its control tokens was spelt out."""

    def add(self, prefill: str, completion: Completion) -> None:
        """Remember a reply. The control tokens of its prefill are real ones."""
        control, text = control_tokens(self._tokenizer), prefill + completion.text
        if not control.pattern.search(text):
            return
        spelt, control_ids = [False] * len(control.pattern.findall(prefill)), set(control.ids.values())
        for sampled, run in itertools.groupby(completion.token_ids, control_ids.__contains__):
            spelt += [not sampled] * len(control.pattern.findall(decode(self._tokenizer, list(run))))
        self._spelt[text.strip()] = spelt

    def mark(self, chat: Sequence[Message]) -> list[Message]:
        """Return the chat for `render_chat`, with the spelt control tokens of each known reply marked."""
        return [self._mark(message) for message in chat] if self._spelt else list(chat)

    def _mark(self, message: Message) -> Message:
        text = message.get("content")
        if message["role"] != "assistant" or not isinstance(text, str) or text.strip() not in self._spelt:
            return message
        spans = (match.span() for match in control_tokens(self._tokenizer).pattern.finditer(text))
        return message | {"content": MarkedText(text, itertools.compress(spans, self._spelt[text.strip()]))}
