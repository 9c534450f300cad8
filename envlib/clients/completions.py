"""Requests to vLLM's `/v1/completions` that send and return token ids, and the parsing of their responses."""

import json
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from envlib.clients.http import FAILURES, HTTPStatusError, Service
from envlib.clients.partial_rollout import ABORTED, Segment
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import check_lengths
from envlib.types.routed_experts import decode_routed_experts
from envlib.types.weight_version import WeightVersion

FIXED_FIELDS = {
    # If omitted, the sampling fields would come from the model's defaults, which the trainer cannot see.
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "logprobs": 0,
    "return_token_ids": True,
    "return_weight_versions": True,
}
STREAM_INTERVAL, LONGEST_INTERVAL, CHUNKS = 16, 128, 16
"""A streamed chunk has `max_tokens / CHUNKS` tokens, clamped to the two intervals. Chunks are large because
each one costs both sides time, and streaming only serves to keep the tokens if a server dies."""

PromptLogprobs = list[dict[int, float]]
"""For each position of a prompt, log-probabilities by token id: first the prompt's own token, then any top-k
tokens. The entry for the first position is empty."""


class NoTokenIds(DistaffError):
    """The server returned text without token ids and log-probabilities."""


class MalformedResponse(DistaffError, ValueError):
    """The server's response is not a completion, or contradicts itself."""


class _Tokens(BaseModel):
    """The sampled tokens of a choice."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    text: str
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]]
    token_logprobs: list[float]


def prompt_logprobs_request(prompts: list[list[int]], top_k: int = 0) -> dict[str, Any]:
    """The body, except for `model`, that makes a server echo the prompts' log-probabilities."""
    prompt = prompts[0] if len(prompts) == 1 else prompts
    request = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": top_k, "temperature": 1.0}
    return request | ({"return_tokens_as_token_ids": True} if top_k else {})


def parse_prompt_logprobs(body: Any, prompts: list[list[int]], top_k: int = 0) -> list[PromptLogprobs]:
    """Parse the response to `prompt_logprobs_request`.

    Raises `LookupError`, `TypeError` or `ValueError` if the server did not echo the log-probabilities.
    """
    echoed = {choice["index"]: choice["logprobs"] for choice in body["choices"]}

    def entry(index: int, position: int) -> dict[int, float]:
        logprobs = {prompts[index][position]: float(echoed[index]["token_logprobs"][position])}
        top = echoed[index]["top_logprobs"][position] if top_k else {}
        return logprobs | {int(token.removeprefix("token_id:")): float(value) for token, value in top.items()}

    try:
        return [
            [{}, *(entry(index, position) for position in range(1, len(prompt)))]
            for index, prompt in enumerate(prompts)
        ]
    except (AttributeError, OverflowError) as error:
        raise ValueError(f"the echoed log-probabilities are malformed: {error}") from None


async def request_segment(
    service: Service, request: dict[str, Any], weight_version: WeightVersion | None
) -> tuple[Segment, Exception | None]:
    """Send one sampling request. Return the tokens that arrived, and the failure that ended them, if any.

    A failure before the first token is raised instead. `MalformedResponse` is raised however many tokens have
    arrived, because none of them can be trusted.
    """
    segment, failure = Segment(), None
    if request.get("stream"):
        interval = min(LONGEST_INTERVAL, max(STREAM_INTERVAL, request["max_tokens"] // CHUNKS))
        request = request | {"stream_interval": interval}
    try:
        async with service.stream("/completions", FIXED_FIELDS | request) as response:
            await _read_response(service, response, segment, weight_version)
    except FAILURES as error:
        if not segment.token_ids:
            raise
        failure = error
    if segment.finish_reason not in ("stop", "length", ABORTED):
        raise DistaffError(f"the server ended a completion early, with the reason '{segment.finish_reason}'")
    if segment.finish_reason == ABORTED and not segment.token_ids:
        raise service.status_error("it aborted the request before its first token", 503)
    return segment, failure


async def _read_response(
    service: Service, response: httpx.Response, segment: Segment, weight_version: WeightVersion | None
) -> None:
    """Append the response's tokens to `segment` as they arrive."""
    finished = False
    try:
        async for body in _json_events(response):
            if reported := body.get("error"):
                raise _stream_error(service, reported)
            for choice in body["choices"]:
                if choice.get("index") or (finished and choice.get("token_ids")):
                    raise ValueError("it has more than one completion")
                _append_choice(service, choice, segment, weight_version)
                finished |= bool(choice.get("finish_reason"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise MalformedResponse(
            f"{service.url} sent a malformed completion ({_describe(error):.200}). See that server's log"
        ) from None
    if not finished:
        raise httpx.RemoteProtocolError("the response ended before the completion had finished")


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    return f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)


def _stream_error(service: Service, error: Any) -> HTTPStatusError:
    """Convert an error event. A stream has already sent status 200, so the event's `code` is the status."""
    fields = error if isinstance(error, dict) else {"message": error}
    code = str(fields.get("code"))
    status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 500
    return service.status_error(str(fields.get("message")), status)


async def _json_events(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Yield each event of a streamed response, or the whole body of a plain one."""
    if not response.headers.get("content-type", "").startswith("text/event-stream"):
        yield _parse_json(await response.aread())
        return
    # Split the bytes here. httpx also splits at U+2028, which JSON may hold, and yields a partial last line.
    unread: list[bytes] = []
    async for data in response.aiter_bytes():
        unread.append(data)
        if b"\n" not in data:
            continue  # joining at every chunk would take quadratic time on a long line
        *lines, rest = b"".join(unread).split(b"\n")
        unread = [rest]
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _parse_json(event)


def _parse_json(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:  # the fast parser refuses the escape of a lone surrogate, which JSON allows
        return well_formed(json.loads(data))


def _append_choice(
    service: Service, choice: dict[str, Any], segment: Segment, weight_version: WeightVersion | None
) -> None:
    """Append a whole choice, or one chunk of a streamed choice, to the segment."""
    ids, logprobs = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs")
    may_be_empty = segment.token_ids or choice.get("finish_reason") in (ABORTED, None)
    if ids or choice.get("text") or not may_be_empty:
        if ids is None or logprobs is None:
            raise NoTokenIds(f"{service.url} returns no token ids and log-probabilities")
        _Tokens(text=choice["text"], token_ids=ids, token_logprobs=logprobs)  # validates them
        versions = [weight_version.version if weight_version else 0] * len(ids)
        check_lengths(ids, logprobs, versions)
        segment.versions += versions
        segment.text += choice["text"]
        segment.token_ids += ids
        segment.logprobs += logprobs
        if (routed_experts := choice.get("routed_experts")) is not None:
            segment.routes = decode_routed_experts(routed_experts)
    # Spans are offsets into the segment. In a stream, vLLM sends them all with the last chunk.
    for span in choice.get("weight_versions") or []:
        if not 0 <= span["start"] <= span["end"] <= len(segment.token_ids):
            raise ValueError(f"a span of weight_versions is outside the {len(segment.token_ids)} tokens")
        # A span's version is older than the expected one if a trainer has just resumed from a checkpoint.
        reported = WeightVersion.parse(span["version"])
        if reported and not (weight_version and reported.version < weight_version.version):
            segment.versions[span["start"] : span["end"]] = [reported.version] * (span["end"] - span["start"])
        elif weight_version:
            segment.token_ids.clear()
            raise service.status_error("it sampled while it did not hold the trainer's weights", 503)
    if choice.get("finish_reason"):
        segment.finish_reason, segment.stop_reason = choice["finish_reason"], choice.get("stop_reason")
