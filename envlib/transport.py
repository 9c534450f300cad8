"""HTTP to another process of the run: wait for it aloud, retry, and give up with a reason."""

import asyncio
import logging
import time
from typing import Any

import httpx
from pydantic import BaseModel

from envlib.errors import DistaffError, Unreachable, first_line

log = logging.getLogger("distaff")

# A server is still starting, has just gone, or is overloaded. Every request of ours is safe to repeat.
_TRY_AGAIN = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
_BUSY = (429, 502, 503, 504)


class Refused(DistaffError):
    """The other process answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Service:
    """One server. `call` blocks and `acall` awaits; both POST a body, or GET without one."""

    def __init__(
        self, name: str, url: str, start_with: str, patience: float, timeout: float, key: str | None = None
    ) -> None:
        self.name, self.url, self.patience = name, url.rstrip("/"), patience
        self._start_with, self._timeout, self._said_at = start_with, timeout, -float("inf")
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise DistaffError(f"the address of {name} must look like http://HOST:PORT, but is '{url}'")
        options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(timeout, connect=10, pool=None),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32),
            # A proxy set for the internet must not receive the traffic between our own processes.
            "trust_env": parsed.host not in ("127.0.0.1", "localhost", "::1"),
        }
        self._client, self._async_client = httpx.Client(**options), httpx.AsyncClient(**options)

    def call(self, path: str, body: BaseModel | dict[str, Any] | None = None) -> httpx.Response:
        request, began = self._request(path, body), time.monotonic()
        while True:
            try:
                return self._accept(self._client.send(request))
            except (httpx.TransportError, Refused) as error:
                time.sleep(self._delay(error, began))

    async def acall(self, path: str, body: BaseModel | dict[str, Any] | None = None) -> httpx.Response:
        request, began = self._request(path, body), time.monotonic()
        while True:
            try:
                return self._accept(await self._async_client.send(request))
            except (httpx.TransportError, Refused) as error:
                await asyncio.sleep(self._delay(error, began))

    async def close(self) -> None:
        self._client.close()
        await self._async_client.aclose()

    def _request(self, path: str, body: BaseModel | dict[str, Any] | None) -> httpx.Request:
        content = body.model_dump(mode="json") if isinstance(body, BaseModel) else body
        return self._client.build_request("GET" if body is None else "POST", self.url + path, json=content)

    def _accept(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        try:
            detail = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            detail = f"{response.status_code} to {response.request.url.path}. Is that the right address?"
        raise Refused(f"{self.name} at {self.url} answered: {detail}", response.status_code)

    def _delay(self, error: Exception, began: float) -> float:
        """Seconds until the next try. Raises if there is to be none."""
        if isinstance(error, Refused):
            if error.status not in _BUSY:
                raise error
        elif not isinstance(error, _TRY_AGAIN):
            raise Unreachable(
                f"{self.name} at {self.url} gave no reply within {self._timeout:.0f} s ({first_line(error)})"
            ) from None
        now = time.monotonic()
        if now - began > self.patience:
            raise Unreachable(
                f"{self.name} at {self.url} did not answer for {self.patience:.0f} s ({first_line(error)}). "
                f"Start it with `{self._start_with}`, or correct its address"
            ) from None
        if now - began > 1 and now - self._said_at > 30:
            log.info("waiting for %s at %s (`%s` starts it)", self.name, self.url, self._start_with)
            self._said_at = now
        return min(1.0, 0.1 + (now - began) / 10)


def rollout_api(url: str, patience: float) -> Service:
    return Service("the rollout API", url, "distaff api", patience, timeout=120)


def inference_server(url: str, patience: float, timeout: float, key: str | None = None) -> Service:
    return Service("the inference server", url, "distaff infer --model MODEL", patience, timeout, key)
