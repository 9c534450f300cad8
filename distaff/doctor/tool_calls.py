"""The check that a tool call survives a round trip through the model's chat template."""

from typing import Any

from distaff.doctor.findings import Finding
from envlib.policy.literals import as_json
from envlib.policy.prompts import prepare_chat
from envlib.policy.template_traits import has_offered_tools, last_turn, read_reply, template_traits
from envlib.runtime.errors import first_line
from envlib.runtime.pretrained import render_chat
from envlib.types.episode import Message, ToolCall

TOPIC = "tool calls"
_PLAIN = {"text": "Oslo", "count": 3}
_AWKWARD = {
    "text": ' it\'s "北京",\n\tC:\\new <b>&</b>\n',
    "digits": "12",
    "flag": True,
    "nested": {"list": [1.5, None, False, 'a "b"\n'], "empty": {}},
    "items": ["é", "3", 3],
}
_TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}
_PROPERTIES = {
    key: {"type": _TYPES[type(value)], "description": "A value."}
    for key, value in (_PLAIN | _AWKWARD).items()
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "store",
        "description": "Store some values.",
        "parameters": {"type": "object", "properties": _PROPERTIES},
    },
}


def check_tool_calls(tokenizer: Any, options: dict[str, Any]) -> list[Finding]:
    """Write a call with the chat template, read it back, and look for its result in the next prompt.

    A failure is a fault only if the episodes that have run in this process offered tools.
    """
    if not tokenizer.chat_template:
        return []
    is_used = has_offered_tools(tokenizer)
    if problem := _round_trip(tokenizer, options, _PLAIN):
        advice = (
            "The model's calls would stay text. Add a response_template to its tokenizer_config.json, or use "
            "another chat template."
        )
        text = f"A call cannot be read back: {problem}."
        if is_used:
            return [Finding("FAULT", TOPIC, f"{text} {advice}")]
        return [Finding("note", TOPIC, f"{text} This matters only if the environment offers tools.")]
    if problem := _round_trip(tokenizer, options, _AWKWARD):
        text = "A call with quotes, newlines or nested values cannot be read back, though a plain one can"
        return [Finding("note", TOPIC, f"{text}: {problem}.")]
    if template_traits(tokenizer, options, True).writes_calls:
        return [Finding("ok", TOPIC, "A call is read back as the template writes it.")]
    return [Finding("ok", TOPIC, "The template writes no calls, so Distaff does. They are read back.")]


def _round_trip(tokenizer: Any, options: dict[str, Any], arguments: dict[str, Any]) -> str:
    """Return what goes wrong with a call that has these arguments, or nothing."""
    call, result = ToolCall("call00000", "store", arguments), "the result to keep"
    request = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    chat: list[Message] = [
        {"role": "user", "content": "Store the values."},
        {"role": "assistant", "content": "", "tool_calls": [request]},
        call.result(result),
    ]
    try:
        prompt, text = last_turn(tokenizer, *prepare_chat(tokenizer, chat[:2], [_TOOL], options))
        messages, with_tools = prepare_chat(tokenizer, chat, [_TOOL], options)
        next_prompt = render_chat(tokenizer, messages, **with_tools)
    except Exception as error:  # a template is code, and can raise anything
        return f"the template fails ({first_line(error)})"
    calls = read_reply(tokenizer, options, prompt, text, [_TOOL]).calls
    if [(read.name, read.arguments) for read in calls] != [(call.name, arguments)]:
        outcome = f"is read as {as_json(calls[0].arguments)}" if calls else "is not read as a call"
        return f"the template writes {text!r:.300}, which {outcome}"
    return "" if result in next_prompt else "the template drops its result"
