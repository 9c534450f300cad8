"""A record of what a hook's calls sampled, from which the temperatures of its sequences are found."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from envlib.types.episode import Completion

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "frequency_penalty": (),
    "presence_penalty": (),
    "logit_bias": (),
    "min_tokens": (),
    "bad_words": (),
    "allowed_token_ids": (),
    "structured_outputs": (),
    "response_format": ({"type": "text"},),
}
"""The request fields that change the sampled distribution, unless they are empty or have these values."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledCall:
    """One completion that a hook received. A call through the `openai` SDK has text, and no token ids."""

    temperature: float
    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str | None = None
    """`None` if the call has `token_ids`, or if its response was streamed."""
    prompt_texts: tuple[str, ...] = ()
    """A prompt that is text, or the contents of its messages other than the assistant's."""
    skewed_by: tuple[str, ...] = ()
    """The request's fields that changed the distribution in a way that the trainer cannot reproduce."""


@dataclass
class _Recording:
    calls: list[SampledCall] | None


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording_calls() -> Iterator[list[SampledCall]]:
    """Yield a list that collects the calls of this block, and of the asyncio tasks that it starts."""
    calls: list[SampledCall] = []
    token = _recording.set(recording := _Recording(calls))
    try:
        yield calls
    finally:
        recording.calls = None  # a background task may keep this context for the rest of the run
        _recording.reset(token)


def record_completion(completion: Completion, temperature: float) -> Completion:
    """Record a completion that has token ids, if calls are being recorded, and return it."""
    if (recording := _recording.get()) and recording.calls is not None:
        call = SampledCall(  # the lists are copied, because a hook may extend them into its next prompt
            temperature=temperature,
            prompt_ids=list(completion.prompt_ids),
            token_ids=list(completion.token_ids),
            logprobs=list(completion.logprobs),
        )
        recording.calls.append(call)
    return completion


def record_response(request: Mapping[str, Any], response: Any) -> None:
    """Record each choice in a response of the `openai` SDK, if calls are being recorded."""
    if not (recording := _recording.get()) or recording.calls is None:
        return
    fields = {**request, **(request.get("extra_body") or {})}
    # A request whose temperature is `None` or the SDK's `omit` is sampled at the API's default.
    temperature = float(fields["temperature"]) if hasattr(fields["temperature"], "__float__") else 1.0
    skewed_by = tuple(
        name for name, neutral in _NEUTRAL_VALUES.items() if fields.get(name) and fields[name] not in neutral
    )
    prompt, messages = fields.get("prompt"), [dict(message) for message in fields.get("messages", [])]
    contents = [message.get("content") for message in messages if message.get("role") != "assistant"]
    call = SampledCall(
        temperature=temperature,
        prompt_ids=[token for token in prompt if isinstance(token, int)] if isinstance(prompt, list) else [],
        prompt_texts=tuple(text for text in [prompt, *contents] if isinstance(text, str)),
        skewed_by=skewed_by,
    )
    choices = getattr(response, "choices", None) or []
    texts = [choice.message.content if messages else choice.text for choice in choices]
    recording.calls += [replace(call, text=text or "") for text in texts] or [call]
