"""The `self.server` of an Atropos environment."""

import logging
import random
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from envlib.atropos.managed import ManagedServer
from envlib.atropos.siblings import gather_or_cancel, stop_if_orphaned
from envlib.clients.inference import InferenceClient
from envlib.config import APIServerConfig
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import encode, render_chat
from envlib.runtime.warn_once import warn_once
from envlib.types.ticket import current_ticket

log = logging.getLogger("distaff")

Sampled = tuple[list[int], list[list[int]], list[list[float]], list[str]]
"""The prompt's token ids, then each choice's token ids, log-probabilities and finish reason."""

_NEUTRAL_VALUES = {"top_p": 1, "top_k": -1}
_LENGTH_KEYS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
_SUPPORTED = {"prompt", "input_ids", "n", "temperature", "stop", "split", "timeout", "seed", *_LENGTH_KEYS}


class ServerManager(InferenceClient):
    """An `InferenceClient` with the methods of Atropos's `ServerManager`."""

    def __init__(
        self, configs: Sequence[APIServerConfig], temperature: float, tokenizer: Callable[[], Any]
    ) -> None:
        super().__init__(configs, temperature)
        self.config, self.servers = configs[0], [self]
        self._temperature, self._env_tokenizer = temperature, tokenizer

    @asynccontextmanager
    async def dedicated_server(self) -> AsyncIterator[Self]:
        """Yield this client. All the calls for one item already go to the same server."""
        yield self

    @asynccontextmanager
    async def managed_server(
        self, tokenizer: Any = None, base_url: str | None = None, preserve_think_blocks: bool = False
    ) -> AsyncIterator[ManagedServer]:
        if base_url and base_url.rstrip("/") not in [server.service.url for server in self.pool.servers]:
            raise DistaffError(
                "managed_server samples from the environment's own servers. Leave base_url out"
            )
        tokenizer = self._env_tokenizer() if tokenizer is None else tokenizer
        yield ManagedServer(self, tokenizer, preserve_think_blocks)

    async def chat_completion(self, **request: Any) -> Any:
        return await super().chat_completion(**self._adapt_request(request))

    async def completion(self, **request: Any) -> Any:
        return await super().completion(**self._adapt_request(request))

    async def tokens_and_logprobs_completion(self, **request: Any) -> Sampled:
        """Sample `n` completions of `input_ids`, `messages` or `prompt`, and return them as token ids."""
        request, ticket, tokenizer = self._adapt_request(request), current_ticket.get(), self._env_tokenizer()
        for key in request.keys() - _SUPPORTED:
            warn_once(f"`{key}` is left out of calls that return token ids")
        prompt, stop = self._prompt_ids(request), request.get("stop") or []
        if request["split"] == "train" and request["temperature"]:
            ticket.temperatures.append(request["temperature"])
        max_tokens = next(filter(None, map(request.get, _LENGTH_KEYS)), None)
        seeds = random.Random(request.get("seed", f"{ticket.seed}/{ticket.number}/{next(ticket.calls)}"))
        calls = [
            self.generate(
                prompt,
                max_tokens=max_tokens or self.model.context or 16,
                temperature=request["temperature"],
                seed=seeds.getrandbits(62),
                stop=[stop] if isinstance(stop, str) else stop,
                version=ticket.version,
                routing_key=ticket.routing_key,
                tokenizer=tokenizer,
            )
            for _ in range(request.get("n", 1))
        ]
        completions = await gather_or_cancel(calls)
        ids = [choice.token_ids for choice in completions]
        logprobs = [choice.logprobs for choice in completions]
        return prompt, ids, logprobs, [choice.finish_reason for choice in completions]

    async def get_logprobs(self, **request: Any) -> dict[str, Any]:
        """For each position of a prompt but the first, list its own token and then the `top_k` likeliest."""
        prompt, ticket = self._prompt_ids(request), current_ticket.get()
        top_k = max(1, request.get("top_k", request.get("top_logprobs", 1)))
        (positions,) = await self.prompt_logprobs([prompt], top_k, ticket.version, ticket.routing_key)
        return {
            "prompt_tokens": prompt,
            "prompt_topk_token_ids": [list(logprobs) for logprobs in positions],
            "prompt_topk_logprobs": [list(logprobs.values()) for logprobs in positions],
        }

    def _prompt_ids(self, request: dict[str, Any]) -> list[int]:
        tokenizer = self._env_tokenizer()
        if request.get("input_ids") is not None:
            return list(request["input_ids"])
        if request.get("messages") is not None:
            return encode(tokenizer, render_chat(tokenizer, request["messages"]))
        return encode(tokenizer, request["prompt"], add_special_tokens=True)

    def _adapt_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults, and drop the sampling fields that would skew training.

        In Atropos, `split` only picks a queue. Here it says whether the completion may be trained on.
        """
        stop_if_orphaned()
        fields = {key: value for key, value in request.items() if value is not None and key != "model"}
        training = current_ticket.get().training and fields.get("split", "train") == "train"
        for key, neutral in _NEUTRAL_VALUES.items() if training else []:
            if fields.pop(key, neutral) != neutral:
                warn_once(f"{key} is left out in training, as the trainer cannot see how it skews sampling")
        return {"temperature": self._temperature} | fields | {"split": "train" if training else "eval"}
