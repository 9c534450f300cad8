"""Remembering an episode's replies, so that a later prompt can hold each one as the model wrote it."""

import itertools
from collections.abc import Sequence
from typing import Any

from envlib.policy.literals import as_json
from envlib.policy.messages import calls_of, reasoning_of, text_of
from envlib.policy.parsing import Reply
from envlib.runtime.control_tokens import MarkedText, control_tokens
from envlib.runtime.pretrained import decode
from envlib.types.episode import Completion, Message


class ReplyHistory:
    """Restores what a reply loses when it becomes a message.

    A later prompt extends the training sequence only if it has the reply's own tokens. But a message has
    neither the whitespace around the reply's parts nor the text of its calls. Nor does it show whether the
    model sampled a control token or spelt it from ordinary tokens.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._spelt: dict[str, list[bool]] = {}
        """For the stripped text of a reply, whether each of its control tokens was spelt out."""
        self._replies: dict[tuple[str, str, str], Reply] = {}
        self.has_headers = False
        """Whether some reply has headers, and so must be taken apart for the template."""

    def add(self, prefill: str, completion: Completion, reply: Reply) -> None:
        """Remember a reply, and the completion that was made of it. Control tokens in a prefill are real."""
        if reply.calls or reply.reasoning is not None or reply.has_headers:
            calls = _calls_key([(call.id, call.name, call.arguments) for call in completion.tool_calls])
            # The first is `completion.message`, and the second is the message that an agent gets.
            self._replies[reply.content.strip(), "", calls] = reply
            if completion.reasoning or calls:
                self._replies[completion.answer, completion.reasoning, calls] = reply
            self.has_headers |= reply.has_headers
        if self._tokenizer is None:
            return
        control = control_tokens(self._tokenizer)
        if not control.pattern.search(reply.text):
            return
        spelt, control_ids = [False] * len(control.pattern.findall(prefill)), set(control.ids.values())
        for sampled, run in itertools.groupby(completion.token_ids, control_ids.__contains__):
            spelt += [not sampled] * len(control.pattern.findall(decode(self._tokenizer, list(run))))
        self._spelt[reply.text.strip()] = spelt

    def find(self, message: Message) -> Reply | None:
        """Return the reply that an assistant's message stands for, if it had reasoning or calls."""
        if not self._replies:
            return None
        calls = [(call["id"], *call["function"].values()) for call in calls_of(message)]
        return self._replies.get((text_of(message).strip(), reasoning_of(message).strip(), _calls_key(calls)))

    def mark(self, chat: Sequence[Message]) -> list[Message]:
        """Return the chat for `render_chat`, with the spelt control tokens of each known reply marked."""
        return [self._mark(message) for message in chat] if self._spelt else list(chat)

    def mark_part(self, part: str, whole: str) -> str:
        """Mark the control tokens in a part of the reply `whole` that the model spelt out.

        Unless the part is the whole reply, a token that was spelt out once is marked wherever it occurs.
        """
        if (spelt := self._spelt.get(whole.strip())) is None:
            return part
        pattern = control_tokens(self._tokenizer).pattern
        matches = list(pattern.finditer(part))
        if part.strip() != whole.strip():
            names = set(itertools.compress(pattern.findall(whole), spelt))
            spelt = [match[0] in names for match in matches]
        return MarkedText(part, (match.span() for match in itertools.compress(matches, spelt)))

    def _mark(self, message: Message) -> Message:
        text = message.get("content")
        if message["role"] != "assistant" or not isinstance(text, str):
            return message
        return message | {"content": self.mark_part(text, text)}


def _calls_key(calls: list[Any]) -> str:
    return as_json(calls) if calls else ""
