"""Prepares a stored chat for the page, with each reply split into its reasoning, answer and tool calls."""

from typing import Any

from envlib.env.transcripts import plain_message
from envlib.policy.call_syntax import ALL_SYNTAXES
from envlib.policy.literals import as_json
from envlib.policy.parsing import parse_reply
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Message


def messages_of(chat: Any) -> list[Message]:
    """Return a stored chat as a list of dicts. An Atropos environment may store anything as a chat."""
    messages = chat if isinstance(chat, list) else [chat] if chat else []
    return [message if isinstance(message, dict) else {"content": message} for message in messages]


def shown_chat(chat: Any) -> list[Message]:
    """Return a chat's messages in the form of `plain_message`, with the replies split."""
    return [split_reply(plain_message(message)) for message in messages_of(chat)]


def split_reply(message: Message) -> Message:
    """Move the reasoning and the calls out of the text of a plain message, if the assistant wrote it."""
    # Every tag and every call has one of these characters, and the parser is slow beside this check.
    if message["role"] == "assistant" and any(mark in message["content"] for mark in "<[{"):
        reply = parse_reply(message["content"], ALL_SYNTAXES)
        calls = [{"name": call.name, "arguments": as_json(call.arguments)} for call in reply.calls]
        if calls or reply.reasoning is not None:
            reasoning = "\n".join(filter(None, [message.get("reasoning"), (reply.reasoning or "").strip()]))
            calls = [*calls, *message.get("tool_calls", [])]
            message = message | {"content": reply.answer.strip(), "reasoning": reasoning, "tool_calls": calls}
    return well_formed(message)
