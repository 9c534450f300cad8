"""Atropos's `managed_server`: its calls return `openai` SDK objects, and it records their tokens as nodes."""

import time
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from envlib.runtime.control_tokens import MarkedText, literal_spans
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import decode, encode, is_special, render_chat
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import NO_LOGPROB, NO_LOSS

if TYPE_CHECKING:
    from envlib.atropos.server import ServerManager

# These hide the thinking tags from a chat template. No template looks for private-use characters.
# Each is as long as its tag, so that the spans of a `MarkedText` stay in place.
_PLACEHOLDERS = {"<think>": "\ue000think\ue001", "</think>": "\ue000/think\ue001"}


@dataclass(frozen=True, eq=False)
class SequenceNode:
    """One sequence so far. `masked_tokens` and `logprobs` have placeholders for tokens not sampled."""

    full_text: str = ""
    tokens: list[int] = field(default_factory=list)
    masked_tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    end_token: int | None = None
    """The last of the `tokens`, if it ended the completion and so is not in `full_text`."""


class ManagedServer:
    """Samples completions, and keeps each conversation as a `SequenceNode` with its exact token ids."""

    def __init__(self, server: "ServerManager", tokenizer: Any, template_sees_thinking: bool) -> None:
        self.server, self.tokenizer, self._template_sees_thinking = server, tokenizer, template_sees_thinking
        self.current_nodes: list[SequenceNode] = []

    def get_state(self) -> dict[str, Any]:
        return {"nodes": list(self.current_nodes)}

    def reset(self) -> None:
        self.current_nodes.clear()

    async def get_logprobs(self, **request: Any) -> dict[str, Any]:
        return await self.server.get_logprobs(**request)

    async def chat_completion(self, *, messages: list[Any], tools: Any = None, **request: Any) -> Any:
        from openai.types.chat import ChatCompletion

        if tools:
            raise DistaffError("managed_server parses no tool calls. Describe the tools in the prompt")
        choices = await self._sample(self._render(messages), False, request)
        for choice in choices:
            choice["message"] = {"role": "assistant", "content": choice.pop("text")}
        return ChatCompletion.model_validate(self._response_body("chat.completion", choices))

    async def completion(self, *, prompt: str, **request: Any) -> Any:
        from openai.types import Completion

        choices = await self._sample(well_formed(prompt), True, request)
        return Completion.model_validate(self._response_body("text_completion", choices))

    async def _sample(self, prompt: str, add_special: bool, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Sample the choices, and record a node for each.

        A prompt that extends a node's text reuses that node's tokens, and the first choice replaces the node.
        """
        prefixes = [node for node in self.current_nodes if prompt.startswith(node.full_text)]
        prefix = max(prefixes, key=lambda node: len(node.full_text), default=SequenceNode())
        new_ids = self._new_ids(prefix, prompt[len(prefix.full_text) :], add_special)
        input_ids = prefix.tokens + new_ids
        ids, *sampled = await self.server.tokens_and_logprobs_completion(**request, input_ids=input_ids)
        choices = []
        for index, (completion_ids, logprobs, reason) in enumerate(zip(*sampled, strict=True)):
            ended = reason == "stop" and self._ends_with_end_token(completion_ids, request.get("stop") or [])
            text = decode(self.tokenizer, completion_ids[:-1] if ended else completion_ids)
            node = SequenceNode(
                prompt + text,
                ids + completion_ids,
                prefix.masked_tokens + [NO_LOSS] * len(new_ids) + completion_ids,
                prefix.logprobs + [NO_LOGPROB] * len(new_ids) + logprobs,
                {"finish_reason": reason},
                completion_ids[-1] if ended else None,
            )
            if prefix in self.current_nodes:
                self.current_nodes[self.current_nodes.index(prefix)] = node
            else:
                self.current_nodes.append(node)
            choices.append({"index": index, "text": text, "finish_reason": reason})
        return choices

    def _ends_with_end_token(self, ids: list[int], stop: str | list[str]) -> bool:
        """Whether a completion that has stopped did so at a token. A stop string stays in the text."""
        text, stops = decode(self.tokenizer, ids), well_formed([stop] if isinstance(stop, str) else stop)
        return bool(ids) and (is_special(self.tokenizer, ids[-1]) or not any(s in text for s in stops))

    def _new_ids(self, prefix: SequenceNode, text: str, add_special: bool) -> list[int]:
        if not prefix.tokens:
            return encode(self.tokenizer, text, add_special_tokens=add_special)
        # An end token is among a node's tokens and not in its text, and the template writes it again.
        ids = encode(self.tokenizer, text)
        return ids[1:] if ids[:1] == [prefix.end_token] else ids

    def _render(self, messages: list[Any]) -> str:
        """Apply the chat template, hiding earlier thinking tags from it unless the caller asked otherwise.

        Some templates strip the thinking from earlier turns, and then no prompt would extend a node.
        """
        placeholders = {} if self._template_sees_thinking else _PLACEHOLDERS
        chat = [dict(message) for message in messages]
        for message in chat:
            for tag, placeholder in placeholders.items():
                if message["role"] == "assistant" and isinstance(message.get("content"), str):
                    message["content"] = message["content"].replace(tag, placeholder)
        text = render_chat(self.tokenizer, chat, add_generation_prompt=chat[-1]["role"] != "assistant")
        spans = literal_spans(text)
        for tag, placeholder in placeholders.items():
            text = text.replace(placeholder, tag)
        return MarkedText(text, spans) if spans else text

    def _response_body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        header = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.server.model.name}
        return header | {"object": kind, "choices": choices}
