"""The calls of Atropos's hooks, which take and return the `openai` client's own objects."""

from typing import Any

import httpx

from envlib.errors import DistaffError
from envlib.labels import Label
from envlib.partial import CUT
from envlib.pool import Pool, Server
from envlib.tickets import current_ticket


class Unrecorded:
    def __init__(self, pool: Pool, temperature: float) -> None:
        self._pool, self._temperature = pool, temperature
        self._clients: dict[Server, Any] = {}

    async def create(self, chat: bool, model: str, split: str, request: dict[str, Any]) -> Any:
        """A call that is cut begins again: its caller gets text, which cannot be continued exactly."""
        import openai

        ticket, training = current_ticket.get(), split == "train"
        request.setdefault("temperature", self._temperature if training else 0.0)
        if training and request["temperature"]:
            if request.get("top_p") not in (None, 1):
                raise DistaffError("top_p skews sampling in a way that the trainer cannot see. Leave it out")
            ticket.temperatures.append(request["temperature"])

        async def send(server: Server, label: Label | None) -> Any:
            if server not in self._clients:
                self._clients[server] = openai.AsyncOpenAI(
                    base_url=server.service.address,
                    api_key=server.key or "none",
                    timeout=server.config.timeout,
                )
            client, name = self._clients[server], request.get("model", model)
            name = label.adapter if label and label.adapter and name == model else name
            try:
                reply = await (client.chat if chat else client).completions.create(
                    **request | {"model": name}
                )
            except openai.APITimeoutError:
                raise
            except openai.APIConnectionError as error:
                raise httpx.NetworkError(str(error)) from None
            except openai.APIStatusError as error:
                # A pause gives a 503, and a swap takes away the adapter that was asked for.
                swapped = error.status_code == 404 and label and label.adapter == name
                if error.status_code == 503 or swapped:
                    raise server.service.refusal(error.message, 503) from None
                raise
            if any(choice.finish_reason == CUT for choice in getattr(reply, "choices", None) or []):
                raise server.service.refusal("it cut the request", 503)
            return reply

        opening = request["messages"][:2] if chat and "messages" in request else request.get("prompt")
        return await self._pool.use(ticket.home if training else ascii(opening), ticket.version, send)
