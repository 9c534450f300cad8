"""Chat messages in OpenAI's format: their text, their reasoning and their tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from envlib.policy.literals import as_json
from envlib.policy.parsing import REASONING_KEYS
from envlib.runtime.errors import DistaffError
from envlib.types.episode import Message

_MEDIA = re.compile(r"(?:input_)?(?:image|audio|video)(?:s|_\w+)?|input_file")
_MEDIA_FIELDS = frozenset({"image", "images", "audio", "audios", "video", "videos"})


def refuse_media(chat: Sequence[Message]) -> None:
    """Raise a `DistaffError` if a message has an image, audio, a video or a file.

    A template would write a placeholder for it, or nothing, and the model would be trained without seeing it.
    """
    for index, message in enumerate(chat):
        if not isinstance(message, Mapping):  # transformers also takes the `openai` client's own objects
            continue
        content = message.get("content")
        if isinstance(content, str) and _MEDIA_FIELDS.isdisjoint(message):
            continue
        kinds = [key for key in message if key in _MEDIA_FIELDS and message[key] not in (None, [], "")]
        parts = content if isinstance(content, list | tuple) else [content]
        if kinds := kinds or [kind for part in parts if (kind := _media_kind(part, message.get("role")))]:
            raise DistaffError(
                f"messages[{index}] has input of the type '{kinds[0]}', but Distaff trains on text only. "
                "Remove the images, audio, video and files, or replace them with text"
            )


def _media_kind(part: Any, role: Any) -> str:
    if not isinstance(part, Mapping):
        return "" if isinstance(part, str | int | float | list | None) else type(part).__name__
    if "type" in part:
        kind = str(part["type"])
        return kind if _MEDIA.fullmatch(kind) or (kind == "file" and "file" in part) else ""
    # Some processors take a part without a type. A tool's result may be any JSON, with any keys.
    return "" if role == "tool" else next((key for key in map(str, part) if _MEDIA.fullmatch(key)), "")


def joined_parts(content: Any) -> Any:
    """Return a content as one text if it is missing or consists of text parts, and otherwise unchanged."""
    if isinstance(content, list) and all(
        isinstance(one, dict) and one.get("type") == "text" for one in content
    ):
        return "\n".join(part["text"] for part in content)
    return "" if content is None else content


def text_of(message: Message) -> str:
    """Return a message's content as one text. Structured data, such as a tool's result, becomes JSON."""
    content = joined_parts(message.get("content"))
    return content if isinstance(content, str) else as_json(content)


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message has in a field of its own."""
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text), "")


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Return a message's calls, each with its `id`, its `type`, and its arguments as a dict."""
    calls = []
    for index, call in enumerate(message.get("tool_calls") or []):
        try:
            function = call.get("function", call)
            name, arguments = function["name"], function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError
        except (ValueError, LookupError, AttributeError):
            problem = f"a tool call needs a name, and arguments that are a JSON object, but is {call!r:.200}"
            raise DistaffError(problem) from None
        extra = call if "function" in call else {}
        fields = {"id": call.get("id") or call_id(index), "type": "function"}
        calls.append(extra | fields | {"function": {"name": name, "arguments": arguments}})
    return calls


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates accept only ids of nine letters and digits
