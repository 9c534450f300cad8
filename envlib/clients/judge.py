"""`Judge`: a model behind an OpenAI-compatible endpoint that grades outputs."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import SecretStr

from envlib.clients.http import Service
from envlib.runtime.errors import DistaffError
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Message

T = TypeVar("T")


class JudgeError(DistaffError):
    """The judge failed, or gave no readable verdict. In `rollout` or `score_group`, it counts as an error."""


class Judge:
    """Asks another model for verdicts. Create one in `setup`, and use it in `rollout` or `score_group`.

        self.judge = Judge("http://127.0.0.1:9002/v1", "my-judge")
        reward = await self.judge.verdict(f"Polite? End with yes or no.\\n{text}", {"yes": 1, "no": 0})

    Args:
        base_url: The endpoint's URL, up to and including `/v1`.
        model: The name of the model to request.
        api_key: A bearer token. It is never logged.
        max_concurrent: The most requests that are in flight at once.
        attempts: How often `verdict` asks before it gives up on an unreadable reply.
        timeout: The seconds to wait for one reply, and for a busy or absent server to recover.
        **request: Further fields of each request, such as `temperature` or `max_tokens`.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        api_key: str | SecretStr | None = None,
        *,
        max_concurrent: int = 16,
        attempts: int = 3,
        timeout: float = 120,
        **request: Any,
    ) -> None:
        if min(max_concurrent, attempts) < 1:
            raise ValueError("a judge's max_concurrent and attempts must be at least 1")
        key = api_key.get_secret_value() if isinstance(api_key, SecretStr) else api_key
        self._service = Service("the judge", base_url, "distaff infer --model MODEL", timeout, timeout, key)
        self._request, self._attempts = {"model": model} | request, attempts
        self._slots = asyncio.Semaphore(max_concurrent)

    async def ask(self, messages: str | Sequence[Message]) -> str:
        """Return the judge's reply to a chat or to one user message, without any reasoning in `<think>` tags.

        Raises:
            JudgeError: If the request fails after its retries, or the reply is empty or truncated.
        """
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        body = self._request | {"messages": well_formed(chat)}
        try:
            async with self._slots:
                response = await self._service.acall("/chat/completions", body)
        except DistaffError as error:  # `Unreachable` would end the command, whereas this costs one episode
            raise JudgeError(str(error)) from None
        try:
            choice = response.json()["choices"][0]
            text = choice["message"]["content"].rpartition("</think>")[2].strip()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JudgeError(f"the judge's response has no text: {response.text!r:.200}") from None
        if choice.get("finish_reason") == "length":
            raise JudgeError("the judge's reply was truncated. Give `Judge` a higher max_tokens")
        if not text:
            raise JudgeError("the judge's reply is empty")
        return text

    async def verdict(
        self, messages: str | Sequence[Message], read: Mapping[str, T] | Callable[[str], T]
    ) -> T:
        """Ask the judge and read its verdict. An unreadable reply is asked for again.

        Args:
            messages: A chat, or the text of a single user message.
            read: Maps each possible label to its value. The last line of the reply must hold exactly one
                label, in any letter case. Or pass a function of the whole reply, such as `float`, which
                raises `ValueError` or `LookupError`, or returns `None`, if it finds no verdict.

        Raises:
            JudgeError: If a request fails, or if no attempt gives a readable verdict.
        """
        for _ in range(self._attempts):
            text = await self.ask(messages)
            try:
                value = read(text) if callable(read) else read[_label_in(text, list(read))]
            except (ValueError, LookupError):
                continue
            if value is not None:
                return value
        raise JudgeError(
            f"no verdict in {self._attempts} replies of the judge. The last ends {text[-200:]!r}"
        )


def _label_in(text: str, labels: list[str]) -> str:
    """Return the one label on a reply's last line. Raise `ValueError` if there are none or several."""
    labels = sorted(labels, key=len, reverse=True)  # so that "not safe" is not read as "safe"
    choices = "|".join(f"({re.escape(label)})" for label in labels)
    matches = re.finditer(rf"(?<!\w)(?:{choices})(?!\w)", text.splitlines()[-1], re.IGNORECASE)
    (label,) = {labels[(match.lastindex or 0) - 1] for match in matches}
    return label
