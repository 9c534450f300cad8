"""The syntaxes in which models write tool calls. gpt-oss puts calls in messages, which `parsing` reads."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from envlib.policy.literals import Cursor, as_json, parse_by_schema, parse_json, portable

Parameters = Mapping[str, Any]
"""The JSON schema of each offered tool's arguments, by the tool's name."""

NAME = r"""[^\s<>\[\]{}()"',]++"""
# DeepSeek's tags have a full-width bar and a lower block.
_BAR, _BLOCK = "\uff5c", "\u2581"
_DSML = f"{_BAR}DSML{_BAR} ?"


class WrittenCall(NamedTuple):
    """A call as the model wrote it."""

    name: str
    arguments: dict[str, Any]
    source: str = ""
    """The text of the arguments, if they were written as one JSON object."""
    id: str = ""
    """The call's id, if the model wrote one."""


class Syntax(NamedTuple):
    """One way to write calls.

    `opening` is a regular expression for the start of a call. `read` takes a cursor that is just past it, and
    moves the cursor past the call or raises `ValueError`.
    """

    name: str
    opening: str
    read: Callable[[Cursor, Parameters], list[WrittenCall]]


def checked_call(name: Any, arguments: Any, source: str = "", id: str = "") -> WrittenCall:
    """Return a call, or raise `ValueError` if it could not be sent on as JSON."""
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return WrittenCall(**portable({"name": name, "arguments": arguments}), source=source, id=id)


def json_arguments(name: str, cursor: Cursor, id: str = "") -> WrittenCall:
    """Read the JSON object of a call whose name is known."""
    source = cursor.json()
    return checked_call(name, parse_json(source), source, id)


def bare_json(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    """Read JSON calls that have no tags around them, and fill the rest of the reply, as Llama 3's do."""
    calls = [_json_call(cursor.json())]
    while not cursor.skip(r"[\s;]*+(?:<\|eo[mt]_id\|>\s*+)?\Z"):
        cursor.skip(r"\s*+;")
        calls.append(_json_call(cursor.json()))
    return calls


def _json_call(text: str) -> WrittenCall:
    call = _from_fields(parse_json(text))
    if start := re.match(r'\{\s*+"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"(?:arguments|parameters)"\s*+:', text):
        with contextlib.suppress(ValueError):  # other fields may follow the arguments
            parse_json(source := text[start.end() : -1].strip())
            return call._replace(source=source)
    return call


def _from_fields(fields: Any) -> WrittenCall:
    fields = fields if isinstance(fields, dict) else {}
    id = fields["id"] if isinstance(fields.get("id"), str) else ""
    return checked_call(fields.get("name"), fields.get("arguments", fields.get("parameters")), id=id)


def _hermes(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    call = _json_call(cursor.json())
    cursor.take(r"\s*+</tool_call>")
    return [call]


def _llama(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    if builtin := cursor.skip(r"(\w++)\.call"):
        return [checked_call(builtin[1], cursor.keywords())]
    calls = [_json_call(cursor.json())]
    while cursor.skip(r"\s*+;?\s*+(?=\{)"):
        calls.append(_json_call(cursor.json()))
    return calls


def _text_until(closing: str, following: str, opening: str) -> str:
    """Return a regular expression for a value that has no escapes, and its closing tag.

    The closing tag counts only before `following`, so a value may mention it. A value never runs on into the
    `opening` of the next call, which keeps the time linear.
    """
    return rf"(?P<value>(?:[^<]++|(?!{closing}\s*+(?:{following})|{opening})<)*+){closing}"


def _qwen_xml(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    name, arguments = cursor.take(f"({NAME})>")[1], {}
    value = _text_until("</parameter>", "<parameter=|</function>", QWEN_XML.opening)
    while argument := cursor.skip(rf"\s*+<parameter=(?P<key>[^<>\n]*+)>{value}"):
        text = argument["value"].removeprefix("\n").removesuffix("\n")
        arguments[argument["key"]] = parse_by_schema(text, argument["key"], tools.get(name))
    cursor.take(r"\s*+</function>\s*+(?:</tool_call>|\Z)")
    return [checked_call(name, arguments)]


def _glm(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    name, arguments = cursor.take(NAME)[0], {}
    value = _text_until("</arg_value>", "<arg_key>|</tool_call>", GLM.opening)
    while argument := cursor.skip(rf"\s*+<arg_key>(?P<key>[^<]*+)</arg_key>\s*+<arg_value>{value}"):
        arguments[argument["key"]] = parse_by_schema(argument["value"], argument["key"], tools.get(name))
    cursor.take(r"\s*+</tool_call>")
    if not arguments and name not in tools:
        raise ValueError("a lone word between the tags is a call only if it names a tool")
    return [checked_call(name, arguments)]


def _mistral(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    if header := cursor.skip(rf"({NAME})(?:\[CALL_ID\](\w*+))?(?:\[ARGS\])?"):
        return [json_arguments(header[1], cursor, header[2] or "")]
    cursor.take(r"(?=\[\s*+\{)")
    return list(map(_from_fields, parse_json(cursor.json())))


def _deepseek_tag(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', _BLOCK)}{_BAR}>"


def _deepseek(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    separator = _deepseek_tag("tool sep")
    header = cursor.skip(rf"function{separator}({NAME})\s*+```(?:json)?") or cursor.take(
        f"({NAME}){separator}"
    )
    call = json_arguments(header[1], cursor)
    cursor.take(
        rf"\s*+(?:```\s*+)?{_deepseek_tag('tool call end')}(?:\s*+{_deepseek_tag('tool calls end')})?"
    )
    return [call]


def _dsml(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    name, arguments = cursor.take(f'({NAME})">')[1], {}
    header = rf'\s*+<{_DSML}parameter name="(?P<key>[^"<]*+)" string="(?P<string>true|false)">'
    value = _text_until(f"</{_DSML}parameter>", f"</?{_DSML}", DSML.opening)
    while argument := cursor.skip(header + value):
        text = argument["value"]
        arguments[argument["key"]] = text if argument["string"] == "true" else parse_json(text)
    cursor.take(rf"\s*+</{_DSML}invoke>(?:\s*+</{_DSML}\w*?calls>)?")
    return [checked_call(name, arguments)]


def _gemma(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
    call = checked_call(cursor.take(NAME)[0], cursor.keywords())
    cursor.take(r"\s*+<tool_call\|>(?:<\|tool_response>\Z)?")
    return [call]


def _python_calls(closing: str) -> Callable[[Cursor, Parameters], list[WrittenCall]]:
    def read(cursor: Cursor, tools: Parameters) -> list[WrittenCall]:
        calls: list[WrittenCall] = []
        while not (calls and cursor.skip(rf"[\s,]*+{closing}")):
            calls.append(checked_call(cursor.take(rf"[\s,]*+({NAME})")[1], cursor.keywords()))
        return calls

    return read


HERMES = Syntax("Hermes", r"<tool_call>\s*+(?=\{)", _hermes)
LLAMA = Syntax("Llama 3", r"<\|python_tag\|>", _llama)
QWEN_XML = Syntax("Qwen3-Coder", r"<tool_call>\s*+<function=", _qwen_xml)
GLM = Syntax("GLM", rf"<tool_call>\s*+(?={NAME}\s*+(?:<arg_key>|</tool_call>))", _glm)
MISTRAL = Syntax("Mistral", r"\[TOOL_CALLS\]\s*+", _mistral)
DEEPSEEK = Syntax(
    "DeepSeek-V3",
    rf"(?:{_deepseek_tag('tool calls begin')}\s*+)?{_deepseek_tag('tool call begin')}",
    _deepseek,
)
DSML = Syntax("DSML", rf'(?:<{_DSML}\w*?calls>\s*+)?<{_DSML}invoke name="', _dsml)
GEMMA = Syntax("Gemma 4", r"<\|tool_call>call:", _gemma)
LFM2 = Syntax("LFM2", r"<\|tool_call_start\|>\s*+\[", _python_calls(r"\]\s*+<\|tool_call_end\|>"))
OLMO = Syntax("Olmo 3", "<function_calls>", _python_calls("</function_calls>"))

ALL_SYNTAXES = (HERMES, LLAMA, QWEN_XML, GLM, MISTRAL, DEEPSEEK, DSML, GEMMA, LFM2, OLMO)


def write_calls(syntax: Syntax | None, functions: list[dict[str, Any]], as_data: Callable[[str], str]) -> str:
    """Write calls for a template that does not. The syntax is LFM2's or DeepSeek's, or else that of Hermes.

    `as_data` marks the names and arguments as text. Its marks survive `+`, but not `join`.
    """
    if syntax is LFM2:
        listed = ", ".join(map(_python_call, functions))
        return "<|tool_call_start|>[" + as_data(listed) + "]<|tool_call_end|>"
    text = ""
    for function in functions:
        if syntax is DEEPSEEK:
            body = as_data(f"{function['name']}\n```json\n{as_json(function['arguments'])}\n```")
            text += "\n" if text else _deepseek_tag("tool calls begin")
            text += _deepseek_tag("tool call begin") + "function" + _deepseek_tag("tool sep")
            text += body + _deepseek_tag("tool call end")
        else:
            text += "<tool_call>" + as_data(as_json(function)) + "</tool_call>"
    return text + _deepseek_tag("tool calls end") if syntax is DEEPSEEK else text


def _python_call(function: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={as_json(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({arguments})"
