"""Putting a chat and its tools into the form that the model's chat template takes.

Whatever the template would drop or refuse is written into the text of the messages instead.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envlib.policy.call_syntax import HERMES, WrittenCall, write_calls
from envlib.policy.literals import as_json
from envlib.policy.messages import calls_of, joined_parts, reasoning_of, refuse_media, text_of
from envlib.policy.parsing import CHANNEL, REASONING_KEYS, Reply, parse_reply
from envlib.policy.replies import ReplyHistory
from envlib.policy.template_traits import TemplateTraits, template_traits
from envlib.policy.tools import CLOSE, OPEN, Tool, tool_schemas, with_all_fields
from envlib.runtime.control_tokens import MarkedText, Markup, control_tokens, literal_spans
from envlib.types.episode import Message

_EXAMPLE_CALL = f'{OPEN}{{"name": NAME, "arguments": {{...}}}}{CLOSE}'
_STRUCTURED_FIELDS = frozenset({"tool_calls", *REASONING_KEYS})


def prepare_chat(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    chat_template_kwargs: dict[str, Any] | None = None,
    history: ReplyHistory | None = None,
) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the options to pass to `render_chat`, so that the prompt lacks nothing.

        chat, options = prepare_chat(tokenizer, row["messages"], row["tools"])
        text = render_chat(tokenizer, chat, **options)

    The number of messages can change: a system message may be added or merged into the first user message,
    results may be merged, and a message with calls may be split. Unknown fields are kept.

    Args:
        tokenizer: The model's tokenizer, or `None` to write the tools, calls and results as plain text.
        messages: A chat in OpenAI's format. A call's arguments are JSON text or a dict. Reasoning is either
            part of the content, or is in `reasoning_content`, `reasoning` or `thinking`.
        tools: OpenAI function schemas, or functions with type hints and Google-style docstrings.
        chat_template_kwargs: The template's options, such as `enable_thinking`.
        history: The episode's earlier replies, if some of the messages were sampled.

    Raises:
        DistaffError: If a message has an image, audio or a video, or has a malformed call.
    """
    refuse_media(messages)
    chat, options = list(messages), chat_template_kwargs or {}
    history = history or ReplyHistory(tokenizer)
    if not (tools or history.has_headers or any(map(_is_structured, chat))):
        return history.mark(chat), options
    schemas = tool_schemas(tools)
    traits = template_traits(tokenizer, options, bool(schemas))
    writer = _Writer(tokenizer, traits, history)
    chat = list(map(writer.message, chat))
    if traits.moves_answer:
        chat = [part for message in chat[:-1] for part in _answer_before_calls(message)] + chat[-1:]
    if not traits.takes_several_calls:
        chat = list(one_call_at_a_time(chat))
    if not traits.writes_results and (schemas or any(message.get("tool_calls") for message in messages)):
        chat = list(map(_result_from_user, chat))
    if schemas and traits.lists_tools:
        listed = list(map(with_all_fields, schemas)) if traits.needs_full_schema else schemas
        options = options | {"tools": listed}
    elif schemas:
        chat = writer.with_tools(chat, schemas)
    if traits.alternates:
        chat = _merge_user_turns(chat)
    return chat if traits.takes_text else list(map(_in_parts, chat)), options


def as_plain_text(
    chat: Sequence[Message], tools: list[dict[str, Any]], history: ReplyHistory | None = None
) -> list[Message]:
    """Write the tools, calls and results as plain messages, for a service that takes no token ids."""
    return prepare_chat(None, chat, tools, history=history)[0]


def _is_structured(message: Message) -> bool:
    """Whether a message has more than a text that any template can take."""
    if not isinstance(message, Mapping):
        return False
    content = message.get("content")
    if not isinstance(content, str) or not _STRUCTURED_FIELDS.isdisjoint(message):
        return True
    return message.get("role") == "assistant" and CHANNEL in content


class _Writer:
    """Rewrites messages for one template."""

    def __init__(self, tokenizer: Any, traits: TemplateTraits, history: ReplyHistory) -> None:
        self._traits, self._history = traits, history
        self._template = None if tokenizer is None else tokenizer.chat_template
        self._control = None if tokenizer is None else control_tokens(tokenizer)
        self._tool_names: dict[str, str] = {}
        """The name of the tool of each call so far, by the call's id."""

    def message(self, message: Message) -> Message:
        if message["role"] == "assistant":
            return self._assistant(message)
        content = message.get("content")
        if message["role"] == "tool" and (name := self._tool_names.get(message.get("tool_call_id", ""))):
            message = {"name": name} | message
        keeps_parts = message["role"] == "user" and self._traits.takes_parts and content is not None
        return message if keeps_parts else message | {"content": joined_parts(content)}

    def with_tools(self, chat: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Describe the tools in the system message, or in the first user message if there can be none."""
        listed = "\n".join(as_json(tool.get("function", tool)) for tool in tools)
        text = f"These tools are at hand:\n{listed}\nTo use one, write "
        if chat and chat[0]["role"] == "system":
            text, chat = f"{text_of(chat[0])}\n\n{text}", chat[1:]
        example = self._traits.example_call or self._as_data(_EXAMPLE_CALL)
        if not self._traits.example_call and self._traits.syntax not in (None, HERMES):
            example = write_calls(self._traits.syntax, [{"name": "NAME", "arguments": {"KEY": "VALUE"}}], str)
        text = self._as_data(text) + example + ", and wait for its result."
        role = "system" if self._traits.takes_system else "user"
        if role == "user" and chat and chat[0]["role"] == "user":
            text, chat = text + "\n\n" + self._as_data(text_of(chat[0])), chat[1:]
        return [{"role": role, "content": Markup(text, literal_spans(text))}, *chat]

    def _assistant(self, message: Message) -> Message:
        traits, calls, sampled = self._traits, calls_of(message), self._history.find(message)
        self._tool_names |= {call["id"]: call["function"]["name"] for call in calls}
        fields = {key: value for key, value in message.items() if key not in _STRUCTURED_FIELDS}
        content = joined_parts(message.get("content"))
        if sampled and calls and not traits.writes_calls:
            return fields | {"content": sampled.opening + self._history.mark_part(sampled.text, sampled.text)}
        if sampled:
            fields |= self._sampled_texts(sampled)
        elif isinstance(content, str):
            fields |= self._given_texts(content, reasoning_of(message))
        if not calls:
            return fields
        if not traits.writes_calls:
            text = write_calls(traits.syntax, [call["function"] for call in calls], self._as_data)
            return fields | {"content": self._as_reply(text_of(fields)) + text}
        if not traits.takes_reasoning_and_answer and fields.get(traits.reasoning_key) and fields["content"]:
            fields[traits.reasoning_key] += "\n\n" + text_of(fields)
            fields["content"] = ""
        written = sampled.calls if sampled else [None] * len(calls)
        return fields | {"tool_calls": list(map(self._call, calls, written))}

    def _sampled_texts(self, reply: Reply) -> Message:
        """Return the content and reasoning from which the template writes a reply as it was sampled."""
        traits = self._traits
        before, after = traits.answer_padding[0], traits.answer_padding[1] if reply.calls else ""
        # Mistral's template refuses an empty message, so a reply that has only tags keeps them.
        only_tags = not (reply.calls or reply.has_headers or (reply.answer + (reply.reasoning or "")).strip())
        in_parts = traits.reasoning_key or traits.closes_reasoning or (reply.has_headers and reply.calls)
        if only_tags or not in_parts:
            content = self._history.mark_part(reply.content.removesuffix(after), reply.text)
            return {"content": reply.opening + content}
        answer = reply.answer.removeprefix("" if reply.reasoning is None else before).removesuffix(after)
        texts = {"content": answer if reply.has_headers else self._history.mark_part(answer, reply.text)}
        if traits.reasoning_key and reply.reasoning and not reply.reasoning.isspace():
            before, after = traits.reasoning_padding
            reasoning = reply.opening[len(reply.opening.rstrip()) :] + reply.reasoning
            texts[traits.reasoning_key] = reasoning.removeprefix(before).removesuffix(after)
        return texts

    def _given_texts(self, content: str, reasoning: str) -> Message:
        """Return the content and reasoning of a message that has no sampled parts to restore."""
        key, answer = self._traits.reasoning_key, self._history.mark_part(content, content)
        if key and not reasoning:
            reply = parse_reply(content, template=self._template)
            if reply.reasoning is not None or reply.has_headers:
                reasoning, answer = (reply.reasoning or "").strip(), reply.answer.strip()
        if reasoning and key:
            return {"content": answer, key: reasoning}
        if reasoning and not self._traits.closes_reasoning:
            answer = "<think>\n" + self._as_data(reasoning) + "\n</think>\n\n" + self._as_reply(answer)
        return {"content": answer}

    def _call(self, call: dict[str, Any], written: WrittenCall | None) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if written and written.source and self._traits.takes_json_arguments:
            arguments = written.source
        elif not self._traits.takes_dict_arguments:
            arguments = as_json(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _as_data(self, text: str) -> str:
        return text if self._control is None else self._control.as_data(text)

    def _as_reply(self, text: str) -> str:
        if self._control is None:
            return text
        return MarkedText(text, literal_spans(self._control.as_reply(text)))


def _answer_before_calls(message: Message) -> list[Message]:
    """Give the text beside a message's calls a message of its own."""
    if not (message.get("tool_calls") and message["content"]):
        return [message]
    return [{key: value for key, value in message.items() if key != "tool_calls"}, _only_calls(message)]


def _only_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": ""}


def one_call_at_a_time(chat: list[Message]) -> Iterator[Message]:
    """Give each call a message of its own, which its result follows."""
    position = 0
    while position < len(chat):
        message, position = chat[position], position + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        # A result that names none of the calls answers the first one that has no result.
        ids = {call["id"] for call in calls}
        results: defaultdict[str | None, deque[Message]] = defaultdict(deque)
        while position < len(chat) and (result := chat[position])["role"] == "tool":
            results[result.get("tool_call_id") if result.get("tool_call_id") in ids else None].append(result)
            position += 1
        for index, call in enumerate(calls):
            yield (_only_calls(message) if index else message) | {"tool_calls": [call]}
            if waiting := results[call["id"]] or results[None]:
                yield waiting.popleft()
        yield from itertools.chain.from_iterable(results.values())


def _result_from_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{text_of(message)}</tool_response>"}


def _in_parts(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _merge_user_turns(chat: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in chat:
        if merged and merged[-1]["role"] == message["role"] == "user":
            merged[-1] = merged[-1] | {"content": f"{text_of(merged[-1])}\n{text_of(message)}"}
        else:
            merged.append(message)
    return merged
