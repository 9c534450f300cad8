"""The OpenAI routes, which validate a request, submit its sequences to the engine and build the response."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from envlib.clients.partial_rollout import ABORTED
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.pretrained import encode, render_chat
from server.http.errors import HttpError
from server.inference.adapters import Adapter
from server.inference.engine import Engine
from server.inference.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    SamplingRequest,
)
from server.inference.responses import ResponseBuilder
from server.inference.sequence import OutputDelta, Sequence, Token


@dataclass(frozen=True)
class Completions:
    """The handlers of the sampling routes, and what they need to know about the served model."""

    engine: Engine
    tokenizer: Any
    name: str
    source: str
    """The model's absolute path, or its name on the Hub."""
    context: int
    """The context length, in tokens."""
    vocab_size: int
    end_ids: frozenset[int]

    async def models(self) -> dict[str, Any]:
        cards = [{"id": self.name, "root": self.source, "max_model_len": self.context}]
        for name, adapter in self.engine.adapters.named.items():
            cards.append({"id": name, "root": adapter.path, "parent": self.name})
        common = {"object": "model", "created": 0, "owned_by": "distaff"}
        return {"object": "list", "data": [card | common for card in cards]}

    async def text(self, body: CompletionRequest, http: Request) -> Response:
        raw: Any = body.prompt
        is_batch = isinstance(raw, list) and raw and not isinstance(raw[0], int)
        prompts = [
            self.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            for prompt in (raw if is_batch else [raw])
        ]
        return await self._respond(body, prompts, body.max_tokens, http)

    async def chat(self, body: ChatRequest, http: Request) -> Response:
        options = body.chat_template_kwargs | {
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
            "continue_final_message": body.continue_final_message,
        }
        try:
            text = render_chat(self.tokenizer, [message.plain() for message in body.messages], **options)
            prompt = encode(self.tokenizer, text)
        except (DistaffError, jinja2.TemplateError, TypeError, ValueError) as error:
            raise HttpError(400, f"the chat could not be rendered: {first_line(error)}", "messages") from None
        return await self._respond(body, [prompt], body.max_completion_tokens or body.max_tokens, http)

    async def generate(self, body: GenerateRequest, http: Request) -> Response:
        """Serve `/generate`, the route of Atropos's wrapper around vLLM, which `managed_server` calls."""
        prompt = body.prompt
        ids = self.encode(prompt, special=True) if isinstance(prompt, str) else prompt.prompt_token_ids
        self._check(body, [ids], 1)
        # Like Atropos's wrapper, this route lowers `max_tokens` to fit the context.
        max_tokens = min(body.max_tokens or self.context, self.context - len(ids))
        deltas = [delta async for delta in self._generate(body, self._adapter(body), [ids], max_tokens, http)]
        deltas.sort(key=lambda delta: delta.index)
        if any(delta.finish_reason == ABORTED for delta in deltas):
            # Atropos's client would score an aborted completion, but it retries after this error.
            raise HttpError(503, "a pause aborted the completion. Send the request again")
        return JSONResponse(
            {
                "text": [delta.text for delta in deltas],
                "finish_reasons": [delta.finish_reason for delta in deltas],
                "logprobs": [[[{token.id: token.logprob}] for token in delta.tokens] for delta in deltas],
                "prompt_token_ids": ids,
                "token_ids": [[token.id for token in delta.tokens] for delta in deltas],
            }
        )

    def encode(self, text: str, special: bool) -> list[int]:
        return encode(self.tokenizer, text, add_special_tokens=special)

    def _adapter(self, body: SamplingRequest) -> Adapter | None:
        adapter = self.engine.adapters.named.get(body.model or "")
        if adapter is None and body.model not in (None, self.name):
            raise HttpError(404, f"the model {body.model!a} does not exist. Use '{self.name}'", "model")
        return adapter

    def _check(self, body: SamplingRequest, prompts: list[list[int]], max_tokens: int | None) -> None:
        if len(prompts) * body.n > MAX_CHOICES:
            raise HttpError(400, f"a request may ask for {MAX_CHOICES} choices at most", "n")
        for prompt in prompts:
            if not prompt:
                raise HttpError(400, "the prompt is empty", "prompt")
            if min(prompt) < 0 or max(prompt) >= self.vocab_size:
                message = f"the prompt has a token id outside the vocabulary of {self.vocab_size}"
                raise HttpError(400, message, "prompt")
            if len(prompt) + (max_tokens or 1) > self.context:
                raise HttpError(
                    400,
                    f"the model's maximum context length is {self.context} tokens, but the prompt has "
                    f"{len(prompt)} and the completion may take {max_tokens or 1}. Shorten one of them",
                    "prompt",
                )

    async def _respond(
        self, body: SamplingRequest, prompts: list[list[int]], max_tokens: int | None, http: Request
    ) -> Response:
        adapter = self._adapter(body)
        self._check(body, prompts, max_tokens)
        builder = ResponseBuilder(body, prompts, body.model or self.name, self.tokenizer)
        deltas = self._generate(body, adapter, prompts, max_tokens, http)
        if body.stream:
            events = _events(deltas, builder, bool(body.stream_options.get("include_usage")))
            return StreamingResponse(events, media_type="text/event-stream")
        if max_tokens == 0:  # the request is for the echo alone
            outputs = [OutputDelta(index, 0, [], "", "length", None, 0) for index in range(len(prompts))]
        else:
            outputs = sorted([delta async for delta in deltas], key=lambda delta: delta.index)
        response = builder.body(outputs) | builder.usage(outputs)
        if isinstance(body, CompletionRequest) and body.echo:
            for choice in response["choices"]:
                prompt, top = prompts[choice["index"]], body.logprobs
                tokens = (
                    []
                    if top is None
                    else await self._prompt_logprobs(prompt, top, adapter, body.echo_temperature)
                )
                builder.prepend(choice, prompt, tokens)
        return JSONResponse(response)

    async def _prompt_logprobs(
        self, prompt: list[int], top: int, adapter: Adapter | None, temperature: float
    ) -> list[Token]:
        try:
            return await asyncio.wrap_future(self.engine.prompt_logprobs(prompt, top, adapter, temperature))
        except (FloatingPointError, RuntimeError) as error:
            raise HttpError(500, f"computing prompt log-probabilities failed: {first_line(error)}") from None

    async def _generate(
        self,
        body: SamplingRequest,
        adapter: Adapter | None,
        prompts: list[list[int]],
        max_tokens: int | None,
        http: Request,
    ) -> AsyncIterator[OutputDelta]:
        """Sample `body.n` sequences for each prompt, and yield their output as the engine delivers it."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[OutputDelta | Exception]()

        def deliver(delta: OutputDelta | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed if the server is stopping
                loop.call_soon_threadsafe(inbox.put_nowait, delta)

        sequences: list[Sequence] = []
        interval = (body.stream_interval or 1) if body.stream else 0
        for prompt in prompts:
            sampling = body.sampling(max_tokens or self.context - len(prompt), self.end_ids, adapter)
            for choice in range(body.n):
                seed = None if body.seed is None else body.seed + choice
                sequence = Sequence(len(sequences), prompt, sampling, seed, self.tokenizer, deliver, interval)
                sequence.skip_draws(min(body.seed_offset, len(prompt)))
                sequences.append(sequence)
        self.engine.submit(sequences)
        unfinished = len(sequences)
        try:
            while unfinished:
                try:
                    delta = await asyncio.wait_for(inbox.get(), timeout=1)
                except TimeoutError:
                    if await http.is_disconnected():
                        return
                    continue
                if isinstance(delta, HttpError):
                    raise delta
                if isinstance(delta, Exception):
                    raise HttpError(500, f"sampling failed: {first_line(delta)}")
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for sequence in sequences:
                sequence.done = True  # if the client has disconnected, this frees the slots


async def _events(
    deltas: AsyncIterator[OutputDelta], builder: ResponseBuilder, with_usage: bool
) -> AsyncIterator[str]:
    """Format the output as server-sent events."""
    sent = []
    try:
        async for delta in deltas:
            sent.append(delta)
            yield f"data: {json.dumps(builder.body([delta]))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(builder.body([]) | builder.usage(sent))}\n\n"
    except HttpError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    yield "data: [DONE]\n\n"
