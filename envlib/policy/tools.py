"""Tools as an environment sees them: the schemas that it offers, and the calls that it gets back."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from envlib.policy.call_syntax import ALL_SYNTAXES, WrittenCall
from envlib.policy.messages import call_id, calls_of
from envlib.policy.parsing import parse_reply
from envlib.runtime.errors import DistaffError
from envlib.types.episode import Message, ToolCall

Tool = dict[str, Any] | Callable[..., Any]
"""An OpenAI function schema, or a function with type hints and a Google-style docstring."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def tool_schemas(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [_schema(tool) if callable(tool) else tool for tool in tools]


def with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Fill in the fields of a schema that OpenAI's API treats as optional."""
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def identified(calls: Sequence[WrittenCall], chat: Sequence[Message] = ()) -> list[ToolCall]:
    """Give each call an id that no call in the chat has. An id that the model wrote is kept if it can be."""
    taken = {call.get("id") for message in chat for call in message.get("tool_calls") or []}
    fresh, results = (id for id in map(call_id, itertools.count()) if id not in taken), []
    for call in calls:
        id = call.id if re.fullmatch("[A-Za-z0-9]{9}", call.id) and call.id not in taken else next(fresh)
        taken.add(id)
        results.append(ToolCall(id, call.name, call.arguments))
    return results


def parse_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """Return a text without its tool calls, and the calls, in any of the known syntaxes."""
    reply = parse_reply(text, ALL_SYNTAXES)
    return reply.content.strip() if reply.calls else text, identified(reply.calls)


def for_template(chat: Sequence[Message]) -> list[Message]:
    """Parse the arguments of tool calls. OpenAI's messages hold JSON text, but most templates need dicts."""
    return [
        message | {"content": message.get("content") or "", "tool_calls": calls}
        if (calls := calls_of(message))
        else message
        for message in chat
    ]


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has its own types for a missing hint or docstring line
        raise DistaffError(f"a function cannot be described as a tool: {error}") from None
