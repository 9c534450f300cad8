"""An OpenAI-compatible server for one episode, which sends an existing agent's calls to its `Policy`."""

import asyncio
import contextlib
import contextvars
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import uvicorn
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from envlib.config import LOOPBACK, loopback_url
from envlib.policy.messages import joined_parts, refuse_media
from envlib.runtime.errors import PromptTooLong
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Completion, Message

if TYPE_CHECKING:
    from envlib.policy.policy import Policy

MAX_BYTES = 64 << 20
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "distaff"}


class _Request(BaseModel):
    """The fields of a request that are used.

    Sampling parameters are ignored. The run's own settings apply, because the trainer computes its
    log-probabilities with them.
    """

    model: str = "policy"
    messages: list[Message] | None = Field(None, min_length=1)
    prompt: str | list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stream: bool | None = None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles Ctrl-C, so uvicorn must not


@contextlib.asynccontextmanager
async def recording_url(policy: "Policy") -> AsyncIterator[str]:
    """Serve a policy on loopback, under a path that cannot be guessed, and yield the base URL.

    A call that fails also fails the episode. An agent may catch the error and give up, and its reward would
    then reflect the error instead of the model.
    """
    base, context = f"/{secrets.token_urlsafe(16)}/v1", contextvars.copy_context()
    failures: list[Exception] = []

    async def create(request: Request) -> Response:
        try:
            if int(request.headers.get("content-length", MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"a request needs a Content-Length of at most {MAX_BYTES >> 20} MiB")
            params = _Request.model_validate(well_formed(await request.json()))
            completions = await asyncio.create_task(_sample(policy, params), context=context.copy())
            return _response(params, completions)
        except Exception as error:
            failures.append(error)
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            detail = {"message": well_formed(str(error)), "type": "invalid_request_error", "code": code}
            return JSONResponse({"error": detail}, 400)

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [_MODEL]})

    routes = [Route(base + path, create, methods=["POST"]) for path in ("/chat/completions", "/completions")]
    app = Starlette(routes=[*routes, Route(f"{base}/models", models)])
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=75)
    server = _Server(config)
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind((LOOPBACK, 0))
        listener.listen()
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield loopback_url(listener.getsockname()[1]) + base
        except Exception:
            if not failures:
                raise
        finally:
            server.should_exit = server.force_exit = True
            for call in server.server_state.tasks:
                call.cancel()
            await asyncio.shield(serving)
    if failures:
        raise failures[0]


async def _sample(policy: "Policy", params: _Request) -> list[Completion]:
    max_tokens = params.max_completion_tokens or params.max_tokens
    limits: dict[str, Any] = {"max_tokens": max_tokens, "stop": params.stop or ()}
    if params.messages is None and params.prompt is None:
        raise ValueError("a request needs messages, or a prompt")
    refuse_media(params.messages or [])
    chat = list(map(_text_message, params.messages or []))
    tools = [] if params.tool_choice == "none" else params.tools or []
    calls = (
        policy.chat(chat, tools=tools, **limits) if chat else policy.complete(params.prompt or "", **limits)
        for _ in range(params.n or 1)
    )
    return await asyncio.gather(*calls)


def _text_message(message: Message) -> Message:
    """Convert an OpenAI message to the form that chat templates expect, whose content is one string."""
    if isinstance(content := joined_parts(message.get("content")), list):
        raise ValueError("only text can be trained on, but a message has a part of another type")
    role = "system" if message["role"] == "developer" else message["role"]
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"role": role, "content": content}


def _agent_message(completion: Completion) -> Message:
    """Return a completion as a server with a reasoning parser would, under both names that the field has."""
    message = completion.message
    for index, call in enumerate(message.get("tool_calls", [])):
        call["index"] = index
    if message["content"].strip() != completion.answer:
        message["content"] = completion.answer
    if completion.reasoning:
        message["reasoning"] = message["reasoning_content"] = completion.reasoning
    return message


def _response(params: _Request, completions: list[Completion]) -> Response:
    """Build the OpenAI response. A streamed response has the whole completion in a single chunk."""
    choices: list[dict[str, Any]] = []
    for index, completion in enumerate(completions):
        key = "delta" if params.stream else "message"
        content = {key: _agent_message(completion)} if params.messages else {"text": completion.text}
        finish_reason = "tool_calls" if completion.tool_calls else completion.finish_reason
        choices.append({"index": index, "finish_reason": finish_reason} | content)
    prompt = len(completions[0].prompt_ids)
    sampled = sum(len(completion.token_ids) for completion in completions)
    kind = "chat.completion.chunk" if params.stream else "chat.completion"
    body = {
        "id": secrets.token_hex(12),
        "object": kind if params.messages else "text_completion",
        "created": int(time.time()),
        "model": params.model,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }
    if params.stream:
        return Response(f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    return JSONResponse(well_formed(body))
