"""The values in a tool call: JSON, Python's and Gemma's literals, and bare text that a schema gives a type.

Everything here raises `ValueError` for a malformed value, and takes time in proportion to the text it reads.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

from envlib.runtime.unicode_text import well_formed

_DOUBLE_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_STRING = rf"""<\|"\|>.*?<\|"\|>|{_DOUBLE_QUOTED}|'(?:[^'\\]++|\\.)*+'"""
_BRACKET = r"(?P<open>[\[{(])|(?P<close>[\]})])"
# Every tag that starts a call has a character that is invalid outside a string. So of the attempts that start
# at different tags, only those that disagree on where the strings are can pass over the same character.
_JSON_TOKEN = re.compile(rf'{_DOUBLE_QUOTED}|{_BRACKET}|(?P<invalid>["\\<_/])', re.DOTALL)
_LITERAL_TOKEN = re.compile(rf"""{_STRING}|{_BRACKET}|(?P<invalid>["'\\<|])""", re.DOTALL)
_NOT_JSON = re.compile(
    rf"""(?P<string>{_STRING})|(?P<word>[\w$@.+-]++)(?P<key>\s*+[:=])?|(?P<invalid>["'<])""", re.DOTALL
)
_ESCAPE = re.compile(r'\\x(?P<byte>[0-9a-fA-F]{2})|\\U(?P<wide>00[01][0-9a-fA-F]{5})|\\.|"', re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Cursor:
    """A position in a text. Reading moves it forward."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def skip(self, pattern: str) -> re.Match[str] | None:
        """Move past a regular expression if it comes next."""
        if match := re.compile(pattern, re.DOTALL).match(self.text, self.position):
            self.position = match.end()
        return match

    def take(self, pattern: str) -> re.Match[str]:
        """Move past a regular expression that must come next."""
        if not (match := self.skip(pattern)):
            raise ValueError(f"expected {pattern}")
        return match

    def json(self) -> str:
        """Move past a JSON object or array, and return its text."""
        self.take(r"\s*+(?=[\[{])")
        return self._balanced(_JSON_TOKEN)

    def keywords(self) -> Any:
        """Move past `(a=1, b='x')` or `{a:1,b:<|"|>x<|"|>}`, and return it as a dict."""
        self.take(r"\s*+(?=[({])")
        return parse_literal("{" + self._balanced(_LITERAL_TOKEN)[1:-1] + "}")

    def _balanced(self, tokens: re.Pattern[str]) -> str:
        start, depth = self.position, 0
        for token in tokens.finditer(self.text, start):
            if token["invalid"]:
                break
            depth += bool(token["open"]) - bool(token["close"])
            if not depth:
                self.position = token.end()
                return self.text[start : self.position]
        raise ValueError("a bracket is not closed")


def as_json(value: Any) -> str:
    """Write JSON as models and chat templates do, without escaping the characters beyond ASCII."""
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str, strict: bool = True) -> Any:
    try:
        return portable(json.loads(text, strict=strict))
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


def portable(value: Any) -> Any:
    """Check that a value survives being written as JSON again, in a prompt or for an agent, and return it.

    That excludes NaN, infinity, and nesting beyond 200 levels. A lone surrogate becomes U+FFFD.
    """
    return from_json(json.dumps(well_formed(value), allow_nan=False))


def parse_literal(text: str) -> Any:
    """Parse JSON that may also have bare keys, Python's constants, and Python's or Gemma's strings."""
    return parse_json(_NOT_JSON.sub(_as_json, text), strict=False)


def parse_by_schema(text: str, key: str, parameters: Any) -> Any:
    """Return the value of the argument `key`, in a syntax that writes the string "3" and the number 3 alike.

    `parameters` is the JSON schema of the tool's arguments. A text that is not of any type that the schema
    allows stays a string. An argument with no declared type is a string unless it reads as something else.
    """
    allowed = _types(_member(_member(parameters, "properties"), key), parameters)
    if allowed == {"string"}:
        return text
    try:
        value = parse_literal(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    fits = not allowed or allowed & _SCHEMA_TYPES[type(value)] or (value is None and "string" not in allowed)
    return value if fits else text


def _types(schema: Any, root: Any, depth: int = 8) -> set[str]:
    """Return the names of the types that a JSON schema allows, or none if it does not say."""
    if not isinstance(schema, dict) or not depth:
        return set()
    declared = schema.get("type")
    types = {
        name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)
    }
    for value in schema.get("enum") or []:
        types |= _SCHEMA_TYPES.get(type(value), {"string"})
    choices = [choice for union in ("anyOf", "oneOf", "allOf") for choice in schema.get(union) or []]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = _member(target, step)
        choices.append(target)
    types = types.union(*(_types(choice, root, depth - 1) for choice in choices))
    return types | {"null"} if types and schema.get("nullable") else types


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _as_json(token: re.Match[str]) -> str:
    if token["invalid"]:
        raise ValueError("a string is not closed")
    if string := token["string"]:
        return json.dumps(string[5:-5]) if string[0] == "<" else f'"{_ESCAPE.sub(_as_escape, string[1:-1])}"'
    return f'"{token["word"]}":' if token["key"] else _CONSTANTS.get(token["word"], token["word"])


def _as_escape(escape: re.Match[str]) -> str:
    """Convert an escape in a Python string to JSON's. As in Python, an unknown one keeps its backslash."""
    if code := escape["byte"] or escape["wide"]:
        return json.dumps(chr(int(code, 16)))[1:-1]
    if escape[0] in ('"', "\\'"):
        return json.dumps(escape[0][-1])[1:-1]
    return escape[0] if escape[0][1] in '"\\/bfnrtu' else "\\" + escape[0]
