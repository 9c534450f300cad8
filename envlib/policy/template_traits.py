"""What a chat template does with tools, calls, results and reasoning, found by rendering small chats."""

import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from envlib.policy.call_syntax import ALL_SYNTAXES, DEEPSEEK, HERMES, LFM2, LLAMA, Syntax
from envlib.policy.messages import call_id
from envlib.policy.parsing import (
    REASONING_KEYS,
    THINKING_TAGS,
    Reply,
    open_reasoning,
    parse_reply,
    parse_with_tokenizer,
)
from envlib.runtime.pretrained import render_chat
from envlib.types.episode import Message

_QUESTION, _ANSWER, _REASONING, _RESULT = "TheQuestion", "TheAnswer", "TheReasoning", "TheResult"
_NAME, _ARGUMENTS = "NAME", {"KEY": "VALUE"}
_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS},
}
_USER = {"role": "user", "content": _QUESTION}
# These templates cannot be made to write a call, but their source shows which family they belong to.
_FAMILY_MARKS = {LFM2: "List of tools: ", DEEPSEEK: DEEPSEEK.opening}


@dataclass(frozen=True)
class TemplateTraits:
    """What one chat template takes. The defaults describe a template that knows nothing of tools."""

    takes_system: bool = True
    takes_text: bool = True
    """False if every content must be a list of parts."""
    takes_parts: bool = False
    """Whether a user's content may be a list of text parts."""
    alternates: bool = False
    """Whether the template refuses two user messages in a row."""
    lists_tools: bool = False
    needs_full_schema: bool = False
    """Whether the template fails on a tool that has no description or no parameters."""
    writes_calls: bool = False
    writes_results: bool = False
    takes_several_calls: bool = True
    moves_answer: bool = False
    """Whether the text beside a call is written after the call's result, where it ends the model's turn."""
    takes_dict_arguments: bool = True
    takes_json_arguments: bool = False
    """Whether arguments that are given as JSON text are written unchanged."""
    syntax: Syntax | None = HERMES
    """The model's own syntax of calls, or `None` if that is unknown."""
    example_call: str = ""
    """A call as the template writes it, if `syntax` reads that back."""
    uses_response_template: bool = False
    """Whether replies are left to the tokenizer's own parser, since no syntax here is the model's."""
    reasoning_key: str = ""
    """The field in which the template takes a message's reasoning, if there is one."""
    takes_reasoning_and_answer: bool = True
    """Whether a message with calls may have both."""
    closes_reasoning: bool = False
    """Whether the template starts every turn after the reasoning, so that a content cannot hold any."""
    reasoning_padding: tuple[str, str] = ("", "")
    answer_padding: tuple[str, str] = ("", "")
    """The whitespace that the template puts between the reasoning and the answer, and before the calls."""

    def syntaxes(self) -> tuple[Syntax, ...]:
        """Return the syntaxes to read: the model's own, and the JSON that any model may write."""
        return tuple(dict.fromkeys([HERMES, LLAMA, self.syntax])) if self.syntax else ALL_SYNTAXES


NO_TEMPLATE = TemplateTraits(syntax=None)
"""For a model without a tokenizer, whose syntax is unknown."""

_known: WeakKeyDictionary[Any, dict[tuple[bool, str], tuple[Any, TemplateTraits]]] = WeakKeyDictionary()
"""For each tokenizer and way of calling its template, the templates that were probed, and the result."""


def template_traits(tokenizer: Any, options: dict[str, Any], offers_tools: bool) -> TemplateTraits:
    """Return the traits of a tokenizer's chat template under these options. Each case is probed once."""
    if tokenizer is None:
        return NO_TEMPLATE
    known, key = _known.setdefault(tokenizer, {}), (offers_tools, repr(options))
    state = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
    if key not in known or known[key][0] != state:
        known[key] = state, _Probe(tokenizer, options, offers_tools).traits()
    return known[key][1]


def read_reply(
    tokenizer: Any,
    options: dict[str, Any],
    prompt: str,
    text: str,
    tools: list[dict[str, Any]],
    truncated: bool = False,
) -> Reply:
    """Split the text that follows a prompt in the model's own syntax. Without tools, no call is read."""
    template, opening = None if tokenizer is None else tokenizer.chat_template, open_reasoning(prompt)
    if not tools and getattr(tokenizer, "response_template", None) is None:
        return parse_reply(text, opening=opening, template=template)
    traits = template_traits(tokenizer, options, bool(tools))
    syntaxes = traits.syntaxes() if tools else ()
    # The tokenizer's parser would complete a call that was cut off.
    if traits.uses_response_template and (
        reply := parse_with_tokenizer(tokenizer, text, prompt, [] if truncated else tools)
    ):
        rest = parse_reply(reply.answer, syntaxes, tools, template=template)
        if reply.calls or not rest.calls:
            return reply
        return reply._replace(content=rest.content, answer=rest.answer, calls=rest.calls)
    return parse_reply(text, syntaxes, tools, opening, template)


def has_offered_tools(tokenizer: Any) -> bool:
    """Whether this process has prepared a chat with tools for this tokenizer."""
    return any(offers_tools for offers_tools, _ in _known.get(tokenizer, ()))


def last_turn(tokenizer: Any, chat: list[Message], options: dict[str, Any]) -> tuple[str, str]:
    """Render a chat, and return its text before the last message, and that message as a model would write it.

    The first is the generation prompt, unless the template writes a finished turn with another beginning.
    """
    finished = options | {"add_generation_prompt": False}
    prompt, text = render_chat(tokenizer, chat[:-1], **options), render_chat(tokenizer, chat, **finished)
    answer = [{"type": "text", "text": _ANSWER}] if isinstance(chat[-1]["content"], list) else _ANSWER
    plain = render_chat(tokenizer, [*chat[:-1], {"role": "assistant", "content": answer}], **finished)
    if not text.startswith(prompt):
        prompt = os.path.commonprefix([plain, text])  # noqa: RUF071, as these are not paths
    return prompt, str(text)[len(prompt) :].removesuffix(plain.rpartition(_ANSWER)[2])


class _Probe:
    def __init__(self, tokenizer: Any, options: dict[str, Any], offers_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._options = options | ({"tools": [_TOOL]} if offers_tools else {})

    def traits(self) -> TemplateTraits:
        plain = self._render([_USER])
        in_parts = self._render([_USER | {"content": [{"type": "text", "text": _QUESTION}]}])
        lists_tools = self._render([_USER], tools=[_TOOL]) not in ("", self._render([_USER], tools=None))
        bare_tool = {"type": "function", "function": {"name": _NAME}}
        traits = TemplateTraits(
            takes_system=_ANSWER in self._render([{"role": "system", "content": _ANSWER}, _USER]),
            takes_text=_QUESTION in plain or _QUESTION not in in_parts,
            takes_parts=in_parts == plain or _QUESTION not in plain,
            alternates=not self._render([_USER, _USER]),
            lists_tools=lists_tools,
            needs_full_schema=lists_tools and not self._render([_USER], tools=[bare_tool]),
        )
        traits = self._with_reasoning(self._with_calls(traits))
        return replace(traits, uses_response_template=not traits.example_call and self._needs_own_parser())

    def _needs_own_parser(self) -> bool:
        """Whether the tokenizer has a response template that finds something which no tag here marks."""
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        has_known_tags = any(tag in str(self._tokenizer.chat_template) for tag in THINKING_TAGS.values())
        reads_reasoning = not has_known_tags and any(key in fields for key in REASONING_KEYS)
        return reads_reasoning or ("tool_calls" in fields and "tools" in self._options)

    def _with_calls(self, traits: TemplateTraits) -> TemplateTraits:
        as_json = json.dumps(_ARGUMENTS, separators=(",", ":"))
        forms = [form for form in (_ARGUMENTS, as_json) if self._writes(_calls("", form))]
        readable = [(form, *found) for form in forms if (found := self._read_back(_calls("", form)))]
        # A template may write a call only if its message has no text, and would then drop every other call.
        writes_beside_text = forms and self._writes(_calls(_ANSWER, forms[0]))
        if not (writes_beside_text and (readable or traits.lists_tools)):
            return self._without_calls(traits)
        arguments, syntax, example = readable[0] if readable else (forms[0], None, "")
        one, two = (self._render(_exchange(_calls("", arguments, count))) for count in (1, 2))
        return replace(
            traits,
            writes_calls=True,
            writes_results=_RESULT in one,
            takes_several_calls=two.count("VALUE") > one.count("VALUE") or (bool(two) and "VALUE" not in one),
            moves_answer=_ANSWER in self._render(_exchange(_calls(_ANSWER, arguments))).partition(_RESULT)[2],
            takes_dict_arguments=arguments == _ARGUMENTS,
            takes_json_arguments=any(form == as_json and as_json in text for form, _, text in readable),
            syntax=syntax,
            example_call=example,
        )

    def _writes(self, message: Message) -> bool:
        """Whether a message's calls make a difference to the template's text."""
        without_calls = self._render([_USER, {"role": "assistant", "content": message["content"]}], False)
        return self._render([_USER, message], False) not in ("", without_calls)

    def _without_calls(self, traits: TemplateTraits) -> TemplateTraits:
        source = str(self._tokenizer.chat_template)
        syntax = next((syntax for syntax, mark in _FAMILY_MARKS.items() if re.search(mark, source)), None)
        if not (syntax or traits.lists_tools):
            return traits
        exchange = self._render(_exchange({"role": "assistant", "content": _ANSWER}))
        return replace(traits, syntax=syntax, writes_results=_RESULT in exchange)

    def _with_reasoning(self, traits: TemplateTraits) -> TemplateTraits:
        message: Message = {"role": "assistant", "content": _ANSWER}
        if traits.writes_calls:
            message = _calls(_ANSWER, _ARGUMENTS if traits.takes_dict_arguments else json.dumps(_ARGUMENTS))

        def rendered(fields: Message) -> str:
            return self._render([_USER, message | fields], prompt=False).rpartition(_QUESTION)[2]

        for key in REASONING_KEYS:
            both = rendered({key: _REASONING})
            if _REASONING in (text := both or rendered({key: _REASONING, "content": ""})):
                return replace(
                    traits,
                    reasoning_key=key,
                    takes_reasoning_and_answer=bool(both),
                    reasoning_padding=_padding(text, _REASONING),
                    answer_padding=_padding(text, _ANSWER),
                )
        text = rendered({})
        return replace(
            traits,
            closes_reasoning=any(tag in text.partition(_ANSWER)[0] for tag in THINKING_TAGS.values()),
            answer_padding=("", _padding(text, _ANSWER)[1]),
        )

    def _read_back(self, message: Message) -> tuple[Syntax, str] | None:
        """Return the syntax that reads a call as the template writes it, and the text of that call."""
        try:
            prompt, text = last_turn(self._tokenizer, [_USER, message], self._options)
        except Exception:  # a template is code, and can raise anything
            return None
        for syntax in ALL_SYNTAXES:
            reply = parse_reply(
                text, [syntax], [_TOOL], open_reasoning(prompt), self._tokenizer.chat_template
            )
            if [call[:2] for call in reply.calls] == [(_NAME, _ARGUMENTS)]:
                return syntax, reply.call_text
        return None

    def _render(self, chat: list[Message], prompt: bool = True, **options: Any) -> str:
        """Return the template's text, or nothing if the template refuses the chat."""
        try:
            return render_chat(
                self._tokenizer, chat, **self._options | options | {"add_generation_prompt": prompt}
            )
        except Exception:
            return ""


def _calls(content: str, arguments: Any, count: int = 1) -> Message:
    function = {"name": _NAME, "arguments": arguments}
    calls = [{"id": call_id(n), "type": "function", "function": function} for n in range(count)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _exchange(message: Message) -> list[Message]:
    """Return a question, an assistant's message, and the results of its calls."""
    ids = [call["id"] for call in message.get("tool_calls", [])] or [call_id(0)]
    results = [{"role": "tool", "tool_call_id": id, "name": _NAME, "content": _RESULT} for id in ids]
    return [_USER, message, *results]


def _padding(text: str, word: str) -> tuple[str, str]:
    match = re.search(rf"(\s*){word}(\s*)", text)
    return (match[1], match[2]) if match else ("", "")
