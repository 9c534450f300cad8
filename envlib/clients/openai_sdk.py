"""Calls through the `openai` SDK, for Atropos hooks, which take and return the SDK's own objects."""

from typing import Any

import httpx

from envlib.clients.partial_rollout import ABORTED
from envlib.clients.pool import Pool, Server
from envlib.clients.stop_strings import USUAL_LIMIT, may_be_too_many, text_field, truncate_choices
from envlib.clients.text_only import warn_left_out
from envlib.runtime.errors import DistaffError
from envlib.runtime.unicode_text import well_formed
from envlib.types.sampled_calls import record_response
from envlib.types.ticket import current_ticket
from envlib.types.weight_version import WeightVersion

_NEED_EVERY_STOP = ("stream", "echo", "logprobs", "extra_body")
"""With these fields a response has more than new text, so the client cannot truncate it at a stop string."""


class OpenAIPassthrough:
    """Sends `openai` SDK calls to the servers of a pool. It records their text, but no tokens."""

    def __init__(self, pool: Pool, temperature: float) -> None:
        self._pool, self._temperature = pool, temperature
        self._clients: dict[Server, Any] = {}
        self._rejects_temperature: set[Server] = set()

    async def create(
        self, chat: bool, model: str, split: str, request: dict[str, Any], extra: dict[str, Any] | None = None
    ) -> Any:
        """Make one call. An aborted call starts over, because text cannot be continued exactly.

        `extra` holds defaults for the request's `extra_body`.
        """
        import openai

        request = well_formed(request)
        ticket, training = current_ticket.get(), split == "train"
        request.setdefault("temperature", self._temperature if training else 0.0)
        if training and request["temperature"] and request.get("top_p") not in (None, 1):
            raise DistaffError("top_p skews sampling in a way that the trainer cannot see. Leave it out")

        async def send(server: Server, served: WeightVersion | None) -> Any:
            if server not in self._clients:
                self._clients[server] = openai.AsyncOpenAI(
                    base_url=server.service.address,
                    api_key=server.key or "none",
                    timeout=server.config.timeout,
                )
            client, name = self._clients[server], request.get("model", model)
            name = served.adapter if served and served.adapter and name == model else name
            endpoint = (client.chat if chat else client).completions
            evaluating = not (training and ticket.training)
            try:
                response = await self._send(server, endpoint, request | {"model": name}, evaluating, extra)
            except openai.APITimeoutError:
                raise
            except openai.APIConnectionError as error:
                raise httpx.NetworkError(str(error)) from None
            except openai.APIStatusError as error:
                # A paused server responds with 503. A weight update unloads the adapter, which gives a 404.
                adapter_unloaded = error.status_code == 404 and served and served.adapter == name
                if error.status_code == 503 or adapter_unloaded:
                    raise server.service.status_error(error.message, 503) from None
                raise
            if _is_aborted(response):
                raise server.service.status_error("it aborted the request", 503)
            return response

        prefix = request["messages"][:2] if chat and "messages" in request else request.get("prompt")
        routing_key = ticket.routing_key if training else ascii(prefix)
        response = await self._pool.use(routing_key, ticket.version, send)
        # Record the temperature only on success, because a hook may retry a rejected call with another one.
        if training and request["temperature"]:
            ticket.temperatures.append(request["temperature"])
        record_response(request, response)
        return response

    async def _send(
        self,
        server: Server,
        endpoint: Any,
        request: dict[str, Any],
        evaluating: bool,
        extra: dict[str, Any] | None,
    ) -> Any:
        """Send the request. If the server rejects it, drop extra stop strings, or an eval's temperature."""
        import openai

        body, extra_body = dict(request), (extra or {}) | (request.get("extra_body") or {})
        if evaluating and server in self._rejects_temperature:
            del body["temperature"]
        while True:
            try:
                response = await endpoint.create(**body | {"extra_body": extra_body or None})
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                only_text = all(body.get(key) is None or body[key] is False for key in _NEED_EVERY_STOP)
                if only_text and may_be_too_many(body.get("stop"), error.status_code, error.message):
                    body["stop"] = body["stop"][:USUAL_LIMIT]
                elif evaluating and "temperature" in body and "temperature" in error.message.lower():
                    del body["temperature"]
                else:
                    raise
        if "temperature" not in body and server not in self._rejects_temperature:
            self._rejects_temperature.add(server)
            warn_left_out(server.service.url, "temperature")
        for choice in getattr(response, "choices", None) or []:
            holder, field = text_field(choice)
            setattr(holder, field, well_formed(getattr(holder, field, None)))
        if body.get("stop") != request.get("stop") and not _is_aborted(response):
            truncate_choices(response.choices, request["stop"])
        return response


def _is_aborted(response: Any) -> bool:
    return any(choice.finish_reason == ABORTED for choice in getattr(response, "choices", None) or [])
