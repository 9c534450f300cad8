"""Servers that speak OpenAI's dialect alone: text goes in and comes out, and is tokenised here."""

import math
from collections.abc import Sequence
from typing import Any

from envlib.episode import Completion
from envlib.errors import DistaffError
from envlib.partial import CUT
from envlib.pretrained import encode
from envlib.transport import Refused, Service

_STANDARD = ("model", "messages", "prompt", "max_tokens", "temperature")
_ENDINGS = {"stop": "stop", "eos": "stop", "end_turn": "stop", None: "stop", "length": "length"}


class TextDialect:
    """Services refuse fields in different ways. This learns what its own accepts."""

    def __init__(self) -> None:
        self._plain = self._renamed = False

    async def ask(self, service: Service, request: dict[str, Any]) -> tuple[str, str]:
        """The text and the finish reason. `request` has `messages` or a `prompt`."""
        chat = "messages" in request
        reply = await self._post(service, "/chat/completions" if chat else "/completions", request)
        try:
            choice = reply.json()["choices"][0]
            text = choice["message"].get("content") if chat else choice["text"]
            reason = choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise service.refusal(f"no completion, but '{reply.text:.200}'", 500) from None
        if reason == CUT:
            raise service.refusal("it cut the request, and text cannot be continued exactly", 503)
        if reason not in _ENDINGS:
            raise DistaffError(f"the server cut a reply short, with the reason '{reason}'")
        if isinstance(text, list):
            text = "".join(part.get("text") or "" for part in text)
        text, last = text or "", request["messages"][-1] if chat else {}
        if last.get("role") == "assistant":  # a service that cannot go on from a prefill may write it again
            text = text.removeprefix(last["content"])
        return text, _ENDINGS[reason]

    async def _post(self, service: Service, path: str, request: dict[str, Any]) -> Any:
        plain, renamed = self._plain, self._renamed
        while True:
            body = {key: value for key, value in request.items() if key in _STANDARD or not plain}
            if renamed and "messages" in body:
                body["max_completion_tokens"] = body.pop("max_tokens")
            try:
                reply = await service.aonce(path, body)
            except Refused as refusal:
                rename = "max_completion_tokens" in str(refusal) and not renamed
                if refusal.status not in (400, 422) or (plain and not rename):
                    raise
                plain, renamed = plain or not rename, renamed or rename
            else:
                self._plain, self._renamed = plain, renamed
                return reply


def retokenized(
    prompt_ids: list[int], text: str, reason: str, stop: Sequence[str], version: int, tokenizer: Any
) -> Completion:
    """Stop strings are sought here, since a service does not say whether it ended at one, or at which."""
    found = min(((text.find(one), one) for one in stop if one in text), default=None)
    shown, written = (text[: found[0]], text[: found[0]] + found[1]) if found else (text, text)
    ids = [] if tokenizer is None else encode(tokenizer, written)
    if tokenizer is not None and reason == "stop" and not found and tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)
    return Completion(
        text=shown,
        prompt_ids=prompt_ids,
        token_ids=ids,
        logprobs=[math.nan] * len(ids),
        versions=[version] * len(ids),
        finish_reason="stop" if found else reason,
    )
