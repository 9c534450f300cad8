"""Tool calls: describing tools to a model, and parsing the calls in its completion."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import from_json

from envlib.runtime.errors import DistaffError
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Message, ToolCall

Tool = dict[str, Any] | Callable[..., Any]
"""An OpenAI function schema, or a function with type hints and a Google-style docstring."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(f"{OPEN}((?:(?!{OPEN}).)*?){CLOSE}", re.DOTALL)
_TOOLS_PROMPT = (
    "These tools are at hand:\n{tools}\n"
    f'To use one, write {OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}, and wait for its result.'
)


def tool_schemas(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [_schema(tool) if callable(tool) else tool for tool in tools]


def parse_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """Return a completion's text without its tool calls, and the calls.

    A call that is malformed, or that is inside the model's reasoning, remains part of the text. A lone
    surrogate in a call becomes U+FFFD.
    """
    thinking, end, answer = text.rpartition("</think>")
    if "<think>" in answer:
        return text, []
    if bare := _parse_call(answer.removeprefix("<|python_tag|>"), 0):  # Llama writes no tags
        return thinking + end, [bare]
    calls: list[ToolCall] = []

    def extract(match: re.Match[str]) -> str:
        call = _parse_call(match[1], len(calls))
        calls.extend([call] if call else [])
        return "" if call else match[0]

    rest = _TAGGED.sub(extract, answer)
    return thinking + end + (rest.strip() if calls else rest), calls


def for_template(chat: Sequence[Message]) -> list[Message]:
    """Parse the arguments of tool calls. OpenAI's messages hold JSON text, but chat templates need dicts."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if isinstance(function["arguments"], str):
            function = function | {"arguments": json.loads(function["arguments"])}
        return call | {"function": function}

    return [
        message | {"content": message.get("content") or "", "tool_calls": list(map(parsed, calls))}
        if (calls := message.get("tool_calls"))
        else message
        for message in chat
    ]


def as_plain_text(chat: Sequence[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Write the tools, calls and results as plain messages, for a template that would silently drop them."""
    system = _TOOLS_PROMPT.format(tools="\n".join(json.dumps(tool.get("function", tool)) for tool in tools))
    plain = []
    for message in for_template(chat):
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        text = message["content"] + "".join(OPEN + json.dumps(call) + CLOSE for call in calls)
        result = {"role": "user", "content": f"<tool_response>{text}</tool_response>"}
        plain.append(result if message["role"] == "tool" else {"role": message["role"], "content": text})
    if plain and plain[0]["role"] == "system":
        system = f"{plain.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *plain]


def _parse_call(text: str, index: int) -> ToolCall | None:
    try:
        # A call must survive being written as JSON again, in a prompt or for an agent. That excludes NaN and
        # infinity, and the nesting beyond 200 levels that `from_json` refuses.
        fields = from_json(json.dumps(well_formed(json.loads(text)), allow_nan=False))
        name, arguments = fields["name"], fields["arguments" if "arguments" in fields else "parameters"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    valid = isinstance(name, str) and isinstance(arguments, dict)
    # Mistral's template accepts only ids of nine letters and digits.
    return ToolCall(f"call{index:05d}", name, arguments) if valid else None


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has its own types for a missing hint or docstring line
        raise DistaffError(f"a function cannot be described as a tool: {error}") from None
