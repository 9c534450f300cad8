"""Stop strings beyond a server's limit: the server gets the first few, and the client looks for the rest."""

from collections.abc import Sequence
from typing import Any

USUAL_LIMIT = 4
"""The limit on stop strings in OpenAI's API, and in vLLM unless `VLLM_MAX_STOP_STRINGS` is set."""
CHECK_EVERY = 256
"""The `max_tokens` of a request that omits some stop strings. It bounds the tokens sampled past a stop."""


def may_be_too_many(stop: Sequence[str] | str | None, status: int, message: str) -> bool:
    """Whether an error may mean that the request had more stop strings than the server takes."""
    over_limit = stop is not None and not isinstance(stop, str) and len(stop) > USUAL_LIMIT
    return over_limit and status in (400, 422) and "stop" in message.lower()


def text_field(choice: Any) -> tuple[Any, str]:
    """Return the object that holds the text of an `openai` SDK choice, and the name of that attribute."""
    return (choice.message, "content") if getattr(choice, "message", None) else (choice, "text")


def truncate_choices(choices: Sequence[Any], stop: Sequence[str]) -> None:
    """Truncate the text of each `openai` SDK choice, in place, just before its first stop string."""
    for choice in choices:
        holder, field = text_field(choice)
        text = getattr(holder, field) or ""
        # A server stops at the string that is completed first.
        if matches := [(start + len(string), start) for string in stop if (start := text.find(string)) >= 0]:
            setattr(holder, field, text[: min(matches)[1]])
            choice.finish_reason = "stop"
