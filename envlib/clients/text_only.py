"""Sampling from servers that offer only OpenAI's API. They return text, which the client tokenizes."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from envlib.clients.http import HTTPStatusError, Service
from envlib.clients.partial_rollout import ABORTED
from envlib.runtime.control_tokens import control_tokens
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.pretrained import encode
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Completion

log = logging.getLogger("distaff")

_STANDARD_FIELDS = ("model", "messages", "prompt", "max_tokens", "temperature")
_FINISH_REASONS = {"stop": "stop", "eos": "stop", "end_turn": "stop", None: "stop", "length": "length"}


class TextOnlyClient:
    """Requests text completions, and learns from the service's errors which request fields it accepts."""

    def __init__(self) -> None:
        self._uses_max_completion_tokens = False
        self._rejected_fields: set[str] = set()

    async def complete(self, service: Service, request: dict[str, Any]) -> tuple[str, str]:
        """Return the completion's text and finish reason. `request` has either `messages` or a `prompt`."""
        chat, request = "messages" in request, well_formed(request)
        response = await self._post(service, "/chat/completions" if chat else "/completions", request)
        try:
            choice = response.json()["choices"][0]
            text = choice["message"].get("content") if chat else choice["text"]
            reason = choice.get("finish_reason")
            if isinstance(text, list):
                text = "".join(part.get("text") or "" for part in text)
            if not (isinstance(text, str | None) and isinstance(reason, str | None)):
                raise TypeError
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise service.status_error(f"no completion, but '{response.text:.200}'", 500) from None
        if reason == ABORTED:
            raise service.status_error("it aborted the request, and text cannot be continued exactly", 503)
        if reason not in _FINISH_REASONS:
            raise DistaffError(f"the server ended a completion early, with the reason '{reason}'")
        text, last = well_formed(text or ""), request["messages"][-1] if chat else {}
        if last.get("role") == "assistant":  # a service that cannot continue a prefill may repeat it
            text = text.removeprefix(last["content"])
        return text, _FINISH_REASONS[reason]

    async def _post(self, service: Service, path: str, request: dict[str, Any]) -> Any:
        """Send the request, changing it after each rejection. Remember only the changes that succeed."""
        # Evaluation uses temperature 0. Any other temperature is recorded with the group, so it must be sent.
        training = bool(request["temperature"])
        known_rejected = self._rejected_fields - ({"temperature"} if training else set())
        rejected, rename_max_tokens, error_text = known_rejected, self._uses_max_completion_tokens, ""
        while True:
            body = {key: value for key, value in request.items() if key not in rejected}
            if rename_max_tokens and "messages" in body:
                body["max_completion_tokens"] = body.pop("max_tokens")
            try:
                response = await service.aonce(path, body)
                break
            except HTTPStatusError as error:
                if error.status not in (400, 422):
                    raise
                if "max_completion_tokens" in str(error) and not rename_max_tokens:
                    rejected, rename_max_tokens = known_rejected | (rejected - {"temperature"}), True
                elif suspects := _suspect_fields(body, str(error)):
                    # Each change restores the temperature, so that it is omitted only as a last resort.
                    rejected = known_rejected | (rejected - {"temperature"}) | suspects
                    error_text = str(error)
                else:
                    raise
        if training and "temperature" in rejected:  # the response only served to identify the cause
            raise Unreachable(
                f"{error_text.rstrip('.')}. A training group is recorded with its temperature, so requests "
                "must include it. Set env.temperature to a value that the model accepts, which is usually 1"
            )
        for field in sorted(rejected - self._rejected_fields):
            warn_left_out(service.url, field)
        self._rejected_fields |= rejected
        self._uses_max_completion_tokens = rename_max_tokens
        return response


def _suspect_fields(body: dict[str, Any], error_text: str) -> set[str]:
    """The fields to omit from the next attempt.

    In order of preference: the optional fields that the error names, the temperature if the error names it,
    or all optional fields.
    """
    extras = body.keys() - {*_STANDARD_FIELDS, "max_completion_tokens"}
    named = body.keys() & set(re.findall(r"\w+", error_text.lower()))
    return named & extras or named & {"temperature"} or extras


def warn_left_out(url: str, field: str) -> None:
    if field == "temperature":
        log.warning(
            "%s refuses the temperature, so evaluation leaves it out. Completions are sampled at the "
            "model's default, and scores will vary from run to run",
            url,
        )
    else:
        log.warning("%s refuses requests that have `%s`, so it is left out", url, field)


def retokenized(
    prompt_ids: list[int], text: str, reason: str, stop: Sequence[str], version: int, tokenizer: Any
) -> Completion:
    """Build a `Completion` by tokenizing text. Its log-probabilities are NaN.

    The stop strings are matched here, because a service does not say whether it stopped at one, or at which.
    """
    match = min(((text.find(string), string) for string in stop if string in text), default=None)
    visible_text, sampled_text = (text[: match[0]], text[: match[0]] + match[1]) if match else (text, text)
    ids = [] if tokenizer is None else encode(tokenizer, control_tokens(tokenizer).as_reply(sampled_text))
    if tokenizer is not None and reason == "stop" and not match and tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)
    return Completion(
        text=visible_text,
        prompt_ids=prompt_ids,
        token_ids=ids,
        logprobs=[math.nan] * len(ids),
        versions=[version] * len(ids),
        finish_reason="stop" if match else reason,
        stop_string=match[1] if match else None,
    )
