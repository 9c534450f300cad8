"""The client for OpenAI-compatible inference servers. It sends and receives token ids wherever it can."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from envlib.clients import completions
from envlib.clients.completions import NoTokenIds, request_segment
from envlib.clients.http import START_SECONDS, HTTPStatusError
from envlib.clients.openai_sdk import OpenAIPassthrough
from envlib.clients.partial_rollout import ABORTED, PartialCompletion, Segment
from envlib.clients.pool import Pool, Server
from envlib.clients.sdk_prompts import chat_as_completion, completion_as_chat, exact_prompt
from envlib.clients.served_model import KEEP_SPECIAL_TOKENS, ServedModel, find_model
from envlib.clients.stop_strings import CHECK_EVERY, USUAL_LIMIT, may_be_too_many
from envlib.clients.text_only import TextOnlyClient, retokenized
from envlib.config import APIServerConfig
from envlib.runtime.errors import DistaffError, PromptTooLong, Unreachable
from envlib.runtime.pretrained import decode, is_special
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Completion
from envlib.types.sampled_calls import record_completion
from envlib.types.weight_version import WeightVersion

log = logging.getLogger("distaff")

STREAM_ABOVE = 32
"""A completion with a larger `max_tokens` is streamed, so that its tokens survive if its server dies."""
_UNSUPPORTED_REQUEST_STATUSES = (400, 404, 405, 415, 422, 500, 501)


class InferenceClient:
    """Samples from a pool of inference servers. An environment has one as `self.server`.

    All the servers hold the same model, which the first server's config names. `temperature` is the default
    for `chat_completion` and `completion`.

        client = InferenceClient(APIServerConfig(base_url="http://127.0.0.1:9001"), temperature=1.0)
        completion = await client.generate([5, 6], max_tokens=8, temperature=1.0, seed=0)
    """

    def __init__(self, config: APIServerConfig | Sequence[APIServerConfig], temperature: float) -> None:
        self.pool = Pool([config] if isinstance(config, APIServerConfig) else config)
        self._config, self.service = self.pool.servers[0].config, self.pool.servers[0].service
        self.text_only = self._config.retokenize
        self._text_client, self._passthrough = TextOnlyClient(), OpenAIPassthrough(self.pool, temperature)
        self._returns_routed_experts: bool | None = None
        """`None` until the first token ids have arrived."""
        self._servers_with_stop_limit: set[Server] = set()
        """The servers that have rejected a request for having too many stop strings."""

    @cached_property
    def model(self) -> ServedModel:
        """The served model. The first access blocks until a server answers."""
        try:
            listing = self.pool.get_from_any("/models").json()
        except HTTPStatusError as error:
            if error.status not in (404, 405) or not self._config.model_name:
                raise
            listing = None
        except ValueError:
            listing = None
        return find_model(listing, self._config.model_name, self.service.url)

    async def wait_for_servers(self) -> None:
        """Wait until every server has started, or for `START_SECONDS` after the first one has.

        An environment should call this before it allocates GPU memory, since a vLLM that is starting on the
        same GPU would count that memory against its own share.
        """
        await asyncio.to_thread(lambda: self.model)
        deadline = time.monotonic() + START_SECONDS
        waits = (server.service.wait_until_up("/models", deadline) for server in self.pool.servers)
        await asyncio.gather(*waits)

    async def generate(
        self,
        prompt_ids: list[int],
        *,
        max_tokens: int,
        temperature: float,
        seed: int,
        stop: Sequence[str] = (),
        stop_ids: Sequence[int] = (),
        version: int | None = None,
        routing_key: str = "",
        tokenizer: Any = None,
        as_text: dict[str, Any] | None = None,
        top_p: float = 1.0,
    ) -> Completion:
        """Sample one completion. If a weight update or a server's death aborts it, continue from its tokens.

        `version` is the weight version that the trainer had published when the task began, or `None` without
        a trainer. Calls with the same `routing_key` go to the same server, and so share its prefix cache.
        `as_text` holds the same prompt as `messages` or `prompt`, for a server that takes no token ids.
        `top_p` is only for completions that are not trained on, as the trainer cannot account for it.
        """
        max_tokens, stop = self._fit_to_context(prompt_ids, max_tokens), well_formed(stop)
        token_ids_error: Exception | None = None
        if not self.text_only or as_text is None:
            readers = partial(self._decode, tokenizer), partial(self._is_special, tokenizer)
            rollout = PartialCompletion(prompt_ids, max_tokens, stop, *readers)
            request = {"temperature": temperature, "stop": list(stop), "stop_token_ids": list(stop_ids)}
            send = partial(
                self._sample_segment, rollout, request | {"top_p": top_p} | KEEP_SPECIAL_TOKENS, seed
            )
            try:
                while not rollout.done:
                    rollout.add(await self.pool.use(routing_key, version, send))
                return record_completion(rollout.completion(), temperature)
            except NoTokenIds as error:
                if version is not None or as_text is None:
                    raise self._no_token_ids_error() from None
                token_ids_error = error
            except HTTPStatusError as error:
                takes_token_ids = self.model.takes_token_ids or self._returns_routed_experts is not None
                if takes_token_ids or error.status not in _UNSUPPORTED_REQUEST_STATUSES or as_text is None:
                    raise
                token_ids_error = error

        async def sample_text(server: Server, served: WeightVersion | None) -> Completion:
            sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
            body = as_text | {"model": self._model_name(served)} | sampling | self.model.text_fields
            text, reason = await self._text_client.complete(server.service, body)
            return retokenized(prompt_ids, text, reason, stop, served.version if served else 0, tokenizer)

        try:
            completion = await self.pool.use(routing_key, version, sample_text)
        except HTTPStatusError as error:
            raise (token_ids_error if token_ids_error and error.status == 404 else error) from None
        if version is not None and not self._config.retokenize:
            raise self._no_token_ids_error()
        if not self.text_only:
            log.info("%s returns no token ids, so text is requested instead", self.service.url)
        self.text_only = True
        return record_completion(completion, temperature)

    async def prompt_logprobs(
        self,
        prompts: list[list[int]],
        top_k: int = 0,
        version: int | None = None,
        routing_key: str | None = None,
    ) -> list[completions.PromptLogprobs]:
        """For each prompt, the log-probabilities of its own token and the `top_k` likeliest at each position.

        With a `routing_key`, the request is routed as in `generate`. Without one, it goes to the first
        server, whatever weights that holds. If the server does not echo log-probabilities, this raises
        `LookupError`, `TypeError` or `ValueError`.
        """
        request = completions.prompt_logprobs_request(prompts, top_k)

        async def send(server: Server, served: WeightVersion | None) -> Any:
            return await server.service.aonce("/completions", request | {"model": self._model_name(served)})

        if routing_key is None:
            response = await self.service.acall("/completions", request | {"model": self.model.name})
        else:
            response = await self.pool.use(routing_key, version, send)
        return completions.parse_prompt_logprobs(response.json(), prompts, top_k)

    async def chat_completion(self, *, split: str = "train", **request: Any) -> Any:
        """The `openai` SDK's `chat.completions.create`, for Atropos hooks. No tokens are recorded."""
        model = self.model
        tokenizer = self._served_tokenizer if model.owner == "vllm" and "messages" in request else None
        if tokenizer is not None and (as_ids := chat_as_completion(tokenizer, request, model.context)):
            response = await self._passthrough.create(False, model.name, split, as_ids, model.text_fields)
            return completion_as_chat(response)
        return await self._passthrough.create(True, model.name, split, request, model.text_fields)

    async def completion(self, *, split: str = "train", **request: Any) -> Any:
        """The `openai` SDK's `completions.create`, for Atropos hooks. No tokens are recorded."""
        model = self.model
        if model.takes_token_ids and "prompt" in request and self._served_tokenizer is not None:
            request["prompt"] = exact_prompt(self._served_tokenizer, request["prompt"])
        return await self._passthrough.create(False, model.name, split, request, model.text_fields)

    async def _sample_segment(
        self,
        rollout: PartialCompletion,
        request: dict[str, Any],
        seed: int,
        server: Server,
        served: WeightVersion | None,
    ) -> Segment:
        """Ask one server, which holds the weight version `served`, for the next segment of a completion."""
        sampled = len(rollout.joined.token_ids)
        fields = {
            "model": self._model_name(served),
            "prompt": rollout.next_prompt,
            "max_tokens": rollout.remaining_tokens,
            "seed": seed + sampled,  # the same seed would repeat the first segment's random draws
            # A streamed response carries no routed experts.
            "stream": rollout.remaining_tokens > STREAM_ABOVE and self._returns_routed_experts is False,
        }
        if self.model.owner == "distaff":  # the embedded server can resume the seed's random stream
            fields |= {"seed": seed, "seed_offset": sampled}
        if self.model.owner == "vllm" and request["temperature"] and not await server.takes_seeds():
            del fields["seed"]
        stop = request["stop"]
        if omits_stops := len(stop) > USUAL_LIMIT and server in self._servers_with_stop_limit:
            fields |= {"stop": stop[:USUAL_LIMIT], "max_tokens": min(rollout.remaining_tokens, CHECK_EVERY)}
            rollout.checks_stop_strings = True
        try:
            segment, failure = await request_segment(server.service, request | fields, served)
        except HTTPStatusError as error:
            if not omits_stops and may_be_too_many(stop, error.status, str(error)):
                self._servers_with_stop_limit.add(server)
                return await self._sample_segment(rollout, request, seed, server, served)
            if error.status == 404 and served and served.adapter:
                raise server.service.status_error(f"it has unloaded adapter {served.adapter}", 503) from None
            raise
        self._returns_routed_experts = self._returns_routed_experts or segment.routes is not None
        if failure:
            self.pool.start_cooldown(server, failure)
        elif served and segment.finish_reason == ABORTED:
            await server.wait_for_new_version(served)
        elif omits_stops and segment.finish_reason == "length" and len(segment.token_ids) == CHECK_EVERY:
            # The completion continues unless it contains a stop string or has reached `max_tokens`.
            segment.finish_reason = ABORTED
        return segment

    def _fit_to_context(self, prompt_ids: list[int], max_tokens: int) -> int:
        if (context := self.model.context) is None:
            return max_tokens
        if len(prompt_ids) >= context:
            raise PromptTooLong(
                f"a prompt of {len(prompt_ids):,} tokens does not fit the context of {context:,}. "
                "Shorten it, or raise inference.max_model_len"
            )
        return min(max_tokens, context - len(prompt_ids))

    def _model_name(self, served: WeightVersion | None) -> str:
        return (served and served.adapter) or self.model.name

    def _decode(self, tokenizer: Any, ids: list[int]) -> str:
        return decode(self._tokenizer if tokenizer is None else tokenizer, ids)

    def _is_special(self, tokenizer: Any, token: int) -> bool:
        return is_special(self._tokenizer if tokenizer is None else tokenizer, token)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.model.tokenizer(None, "env.tokenizer_name")

    @cached_property
    def _served_tokenizer(self) -> Any:
        """The tokenizer that the server itself uses, or `None` if this machine does not have it."""
        try:
            return self._tokenizer
        except DistaffError:
            log.warning(
                "the tokenizer of '%s' did not load, so `chat_completion` and `completion` leave tokenizing "
                "to the server. It may read a control token in a message as a real one, and repeat BOS",
                self.model.source,
            )
            return None

    def _no_token_ids_error(self) -> Unreachable:
        return Unreachable(
            f"{self.service.url} returns no token ids and log-probabilities. Use `distaff infer` or vLLM, or "
            "set openai.retokenize to train on its text, whose token ids may differ from the sampled ones"
        )
