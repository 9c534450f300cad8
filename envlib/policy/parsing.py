"""Splitting a reply into its reasoning, its answer and its tool calls.

A reply is read once from left to right, so a tag inside a call's argument is only text, and so is a call
inside the reasoning. Whatever is malformed stays in the answer.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from envlib.policy.call_syntax import Parameters, Syntax, WrittenCall, bare_json, checked_call, json_arguments
from envlib.policy.literals import Cursor

THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names that APIs and chat templates give to the reasoning in an assistant's message."""
CHANNEL = "<|channel|>"

_FIRST_HEADER = re.compile(r"\s*+(?:<\|start\|>assistant\s*+)?(?:to=[^\s<]++\s*+)?<\|channel\|>")
_HEADER_END = re.compile(r"<\|(?:message|end|call|return)\|>|\Z")
_BODY_END = re.compile(r"<\|(?:end|call|return)\|>|\Z")


class Reply(NamedTuple):
    """The parts of one assistant's turn. They keep the whitespace that the model wrote around them."""

    text: str
    content: str
    """The text without its calls."""
    answer: str
    reasoning: str | None = None
    """`None` if the reply has no block of reasoning."""
    calls: Sequence[WrittenCall] = ()
    call_text: str = ""
    """The text of the calls alone."""
    opening: str = ""
    """The tag with which the prompt opened the reasoning. It comes just before `text`."""
    has_headers: bool = False
    """Whether the text has headers that the chat template writes itself, so that it cannot be a `content`."""


class _Part(NamedTuple):
    kind: Literal["answer", "reasoning", "call", "tag", "gap"]
    """A gap is whitespace that only separates a call or the reasoning from its neighbour."""
    text: str
    calls: Sequence[WrittenCall] = ()


def open_reasoning(prompt: str) -> str:
    """Return the tag and whitespace with which a prompt ends, if they open the reasoning."""
    tail = str.__getitem__(prompt, slice(-32, None))  # a `MarkedText` would visit each of its spans
    for tag in THINKING_TAGS:
        if tail.rstrip().endswith(tag):
            return tail[tail.rindex(tag) :]
    return ""


def parse_reply(
    text: str,
    syntaxes: Sequence[Syntax] = (),
    tools: Sequence[dict[str, Any]] = (),
    opening: str = "",
    template: Any = None,
) -> Reply:
    """Split a reply, in time that is linear in its length.

    Args:
        text: The reply, with any prefill.
        syntaxes: The syntaxes in which to look for calls. If there are none, all calls stay text.
        tools: The schemas of the offered tools, which give arguments their types where the syntax does not.
        opening: The result of `open_reasoning` for the prompt.
        template: The model's chat template, if it is known. Tags other than `<think>` then count only if the
            template has them.
    """
    if not (syntaxes or opening or "<" in text or "[" in text):
        return Reply(text, text, text)
    tags = tuple(
        tag
        for tag, closing in THINKING_TAGS.items()
        if (opening.startswith(tag) or tag in text or closing in text)
        and (tag == "<think>" or template is None or closing in str(template))
    )
    has_channels = CHANNEL in text and (
        bool(_FIRST_HEADER.match(text)) if template is None else CHANNEL in str(template)
    )
    if not (tags or syntaxes or has_channels):
        return Reply(text, text, text)
    functions = [tool.get("function", tool) for tool in tools]
    parameters = {function.get("name"): function.get("parameters") for function in functions}
    if has_channels:
        parts, opening = _read_channels(text, parameters if syntaxes else None), ""
    else:
        parts = _read_tags(text, tags, tuple(syntaxes), parameters, opening.strip())

    kept = [part for part in parts if part.text and part.kind != "call"]
    while kept and kept[-1].kind == "gap":
        kept.pop()
    between = "\n" if has_channels else ""
    blocks = [part.text for part in parts if part.kind == "reasoning"]
    return Reply(
        text=text,
        content="".join(part.text for part in kept),
        answer=between.join(part.text for part in parts if part.kind == "answer" and part.text),
        reasoning="\n".join(blocks) if blocks else None,
        calls=[call for part in parts for call in part.calls],
        call_text="".join(part.text for part in parts if part.kind == "call"),
        opening=opening,
        has_headers=has_channels,
    )


def parse_with_tokenizer(tokenizer: Any, text: str, prompt: str, tools: list[dict[str, Any]]) -> Reply | None:
    """Split a reply by the tokenizer's `response_template`. Return `None` if that cannot read it."""
    try:
        message = tokenizer.parse_response(text, prefix=str(prompt), tools=tools)
        functions = [call.get("function", call) for call in (tools and message.get("tool_calls")) or []]
        calls = [checked_call(function["name"], function.get("arguments", {})) for function in functions]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    answer = str(message.get("content") or "")
    reasoning = next((str(message[key]) for key in REASONING_KEYS if message.get(key)), None)
    if not calls and reasoning is None and answer.strip() == text.strip():
        return None
    return Reply(text, answer if calls else text, answer, reasoning, calls, has_headers=True)


@functools.cache
def _scanner(tags: tuple[str, ...], syntaxes: tuple[Syntax, ...]) -> re.Pattern[str]:
    """Return a pattern whose n-th group is the opening of the n-th syntax, and which also finds the tags."""
    openings = [f"({syntax.opening})" for syntax in syntaxes]
    return re.compile(
        "|".join(openings + [re.escape(one) for tag in tags for one in (tag, THINKING_TAGS[tag])])
    )


def _read_tags(
    text: str, tags: tuple[str, ...], syntaxes: tuple[Syntax, ...], tools: Parameters, opened: str
) -> list[_Part]:
    """Split a reply in which tags mark the reasoning and the calls. `opened` is a tag in the prompt."""
    parts: list[_Part] = []
    scanner, position = _scanner(tags, syntaxes), 0
    done = 0  # `parts` holds the text up to here
    settled = 0  # the number of parts up to the end of the last reasoning

    def add_answer(end: int, before_reasoning: bool = False) -> None:
        between = text[done:end]
        is_padding = between.isspace() and (before_reasoning or (parts and parts[-1].kind == "call"))
        parts.append(_Part("gap" if is_padding else "answer", between))

    def add_calls(read: Callable[[Cursor, Parameters], list[WrittenCall]], start: int, body: int) -> None:
        nonlocal done, position
        with contextlib.suppress(ValueError):
            calls = read(cursor := Cursor(text, body), tools)
            add_answer(start)
            parts.append(_Part("call", text[start : cursor.position], calls))
            done = position = cursor.position

    def add_reasoning(closing: str) -> None:
        nonlocal done, position, settled
        end = found if (found := text.find(closing, position)) >= 0 else len(text)
        parts.extend([_Part("reasoning", text[position:end]), _Part("tag", text[end : end + len(closing)])])
        done = position = min(end + len(closing), len(text))
        settled = len(parts)

    if opened in tags:
        if repeated := re.match(rf"\s*+{re.escape(opened)}", text):
            parts.append(_Part("tag", repeated[0]))
            position = repeated.end()
        add_reasoning(THINKING_TAGS[opened])
    while position < len(text):
        if syntaxes and len(parts) == settled and position == done:
            add_calls(bare_json, position, position)
        if not (match := scanner.search(text, position)):
            break
        position = match.end()
        if match.lastindex:
            add_calls(syntaxes[match.lastindex - 1].read, *match.span())
        elif match[0] in tags:
            add_answer(match.start(), before_reasoning=True)
            parts.append(_Part("tag", match[0]))
            add_reasoning(THINKING_TAGS[match[0]])
        else:  # a closing tag alone shows that the text before it was reasoning
            earlier = "".join(part.text for part in parts[settled:]) + text[done : match.start()]
            parts[settled:] = [_Part("reasoning", earlier), _Part("tag", match[0])]
            done, settled = position, len(parts)
    add_answer(len(text))
    return parts


def _read_channels(text: str, tools: Parameters | None) -> list[_Part]:
    """Split a reply in gpt-oss's Harmony format: messages whose headers have a channel and a recipient."""
    parts, position = [], 0
    while position < len(text):
        edge = _HEADER_END.search(text, position)
        assert edge
        header, start, position = text[position : edge.start()], position, edge.end()
        if edge[0] != "<|message|>":
            stray = re.split(r"<\|(?:start|channel)\|>", header, maxsplit=1)[0]
            parts += [_Part("answer", stray), _Part("tag", text[start + len(stray) : position])]
            continue
        recipient = re.search(r"\bto=(functions\.)?([^\s<]++)", header)
        if tools is not None and recipient and (recipient[1] or recipient[2] in tools):
            with contextlib.suppress(ValueError):
                call = json_arguments(recipient[2], cursor := Cursor(text, position))
                position = cursor.take(rf"\s*+(?:{_BODY_END.pattern})").end()
                parts.append(_Part("call", text[start:position], [call]))
                continue
        end = _BODY_END.search(text, position)
        assert end
        body = _Part(
            "reasoning" if f"{CHANNEL}analysis" in header else "answer", text[position : end.start()]
        )
        parts += [_Part("tag", text[start:position]), body, _Part("tag", end[0])]
        position = end.end()
    return parts
