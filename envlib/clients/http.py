"""The HTTP client for the other processes of a run, and the retry loop that their callers share.

`retry` and `aretry` repeat a request. A `RetryPolicy` decides how long they back off and when they give up.
"""

import asyncio
import email.utils
import itertools
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel
from pydantic_core import to_json

from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError, Unreachable, first_line
from envlib.runtime.redaction import register_secret, run_token
from envlib.types.serialization import MEDIA_TYPE, SerializedGroup

log = logging.getLogger("distaff")

T = TypeVar("T")
Body = BaseModel | dict[str, Any] | SerializedGroup | None
RetryPolicy = Callable[[Exception, float], float]
"""Takes an error and the `time.monotonic()` of the request's first failure. Returns the seconds to wait
before the next attempt, or raises to give up."""

# These mean that a server is still starting, has just died, or is overloaded.
_TRANSIENT_ERRORS = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
_TRANSIENT_STATUSES = (429, 502, 503, 504, 507, 529)
# A server that closes an idle connection just as a request is sent on it causes one of these.
_CONNECTION_LOST = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)

KEEP_ALIVE_SECONDS = 3
"""Shorter than uvicorn's 5 s, so that no request is sent on a connection that the server is closing."""
API_RESPONSE_SECONDS = 120
START_SECONDS = 120
"""Once one inference server is up, the others get this long to start."""
START_POLL_SECONDS = 0.2


class HTTPStatusError(DistaffError):
    """A server responded with an error status. `retry_after` is its `Retry-After` header, in seconds."""

    def __init__(self, message: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


FAILURES = (httpx.TransportError, HTTPStatusError)
"""The errors that a single attempt at a request can raise."""


def is_transient(error: Exception) -> bool:
    if isinstance(error, HTTPStatusError):
        return error.status in _TRANSIENT_STATUSES
    return isinstance(error, _TRANSIENT_ERRORS)


def back_off(error: Exception, waited: float) -> float:
    """The seconds to wait before the next attempt on a server that has been failing for `waited` seconds."""
    if isinstance(error, HTTPStatusError) and error.retry_after is not None:
        return max(0.05, error.retry_after)
    if isinstance(error, HTTPStatusError) and error.status == 429:
        return min(30.0, 0.5 + waited / 2)
    return min(1.0, 0.1 + waited / 10)


@heartbeat.idle()
def retry(attempts: Sequence[tuple[Callable[[], T], RetryPolicy]], began: float | None = None) -> T:
    """Make each attempt in turn until one succeeds, backing off whenever all of them have failed.

    Several attempts are alternatives, such as one request to different servers. The policies measure time
    from `began`, which defaults to the first failure.
    """
    while True:
        for attempt, policy in attempts:
            try:
                return attempt()
            except FAILURES as error:
                began = began or time.monotonic()
                seconds = policy(error, began)
        time.sleep(seconds)


async def aretry(attempt: Callable[[], Awaitable[T]], policy: RetryPolicy) -> T:
    """The asynchronous form of `retry`, for a single server."""
    began = None
    while True:
        try:
            return await attempt()
        except FAILURES as error:
            began = began or time.monotonic()
            await asyncio.sleep(policy(error, began))


def on_lost_connection(max_attempts: int) -> RetryPolicy:
    """A policy for one request: resend it at once if its connection was lost, and raise any other error."""
    failures = itertools.count(1)

    def policy(error: Exception, began: float) -> float:
        if not isinstance(error, _CONNECTION_LOST) or next(failures) >= max_attempts:
            raise error
        return 0

    return policy


class Service:
    """The HTTP client for one server. Each request is a POST if it has a body, and otherwise a GET.

    `call` and `fetch` block, and `acall` is awaited. All three retry transient errors for up to
    `wait_timeout` seconds, so their requests must be safe to repeat. `once`, `aonce` and `stream` make a
    single attempt. `timeout` limits the wait for one response. `name` and `start_command` are for messages.
    """

    def __init__(
        self,
        name: str,
        url: str,
        start_command: str,
        wait_timeout: float,
        timeout: float,
        key: str | None = None,
    ) -> None:
        self.name, self.wait_timeout, self.address = name, wait_timeout, url.rstrip("/")
        self.url = re.sub(r"(?<=//)[^/]*@", "", self.address)
        """The address for use in messages. It omits any password that `address` contains."""
        self._start_command, self._timeout, self._logged_at = start_command, timeout, -float("inf")
        self._key = register_secret(key)
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise DistaffError(f"the address of {name} must look like http://HOST:PORT, but is '{self.url}'")
        register_secret(parsed.password)
        # A proxy set for the internet must not receive the traffic between our own processes.
        trust_env = not re.fullmatch(r"127(\.\d+){3}|localhost|::1", parsed.host)
        self._options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "limits": httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
            "trust_env": trust_env,
            "verify": httpx.create_ssl_context(trust_env=trust_env),  # slow to create, so it is shared
        }
        self._client = httpx.Client(**self._options)
        self._idle_clients: list[httpx.AsyncClient] = []

    def call(self, path: str, body: Body = None) -> httpx.Response:
        return retry([(partial(self.once, path, body), self.retry_delay)])

    def fetch(self, path: str, body: Body, read: Callable[[httpx.Response], T]) -> T:
        """Like `call`, but `read` consumes the body as it arrives, and runs again if the body breaks off."""

        def attempt() -> T:
            with closing(self._client.send(self._request(path, body), stream=True)) as response:
                if not response.is_success:
                    response.read()
                return read(self._raise_for_status(response))

        return retry([(attempt, self.retry_delay)])

    async def acall(self, path: str, body: Body = None) -> httpx.Response:
        return await aretry(partial(self.aonce, path, body), self.retry_delay)

    async def wait_until_up(self, path: str, deadline: float) -> None:
        """Poll `path` until the server sends any response, even an error, or until the deadline passes."""

        def policy(error: Exception, began: float) -> float:
            if isinstance(error, HTTPStatusError) or time.monotonic() + START_POLL_SECONDS >= deadline:
                raise error
            return START_POLL_SECONDS

        with suppress(*FAILURES):
            await aretry(partial(self.aonce, path, timeout=2), policy)

    @heartbeat.idle()
    def once(self, path: str, body: Body = None, timeout: float | None = None) -> httpx.Response:
        return self._raise_for_status(self._client.send(self._request(path, body, timeout)))

    async def aonce(self, path: str, body: Body = None, timeout: float | None = None) -> httpx.Response:
        with self._async_client() as client:
            return self._raise_for_status(await client.send(self._request(path, body, timeout)))

    @asynccontextmanager
    async def stream(self, path: str, body: Body) -> AsyncIterator[httpx.Response]:
        """Yield a response whose body has not been read yet."""
        with self._async_client() as client:
            async with aclosing(await client.send(self._request(path, body), stream=True)) as response:
                if not response.is_success:
                    await response.aread()
                yield self._raise_for_status(response)

    def accept(self, media_type: str) -> None:
        """Set the `Accept` header of all later requests."""
        self._client.headers["Accept"] = media_type

    async def close(self) -> None:
        self._client.close()
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    def status_error(self, detail: str, status: int, retry_after: float | None = None) -> HTTPStatusError:
        """Build the error for a failure that this server reported or caused, with the API key redacted."""
        detail = detail.replace(self._key, "***") if self._key else detail  # some servers quote a wrong key
        return HTTPStatusError(f"{self.name} at {self.url} answered: {detail:.1000}", status, retry_after)

    def retry_delay(self, error: Exception, began: float) -> float:
        """The default `RetryPolicy`: back off from a transient error, and raise any other."""
        if not is_transient(error):
            raise self.final_error(error) from None
        return self.log_and_back_off(error, began)

    def final_error(self, error: Exception) -> DistaffError:
        """The error to raise for a request that will not be retried."""
        if isinstance(error, HTTPStatusError):
            return error
        return Unreachable(
            f"{self.name} at {self.url} did not respond within {self._timeout:.0f} s ({first_line(error)})"
        )

    def log_and_back_off(self, error: Exception, began: float) -> float:
        """A `RetryPolicy` that backs off from any error, logs the wait, and gives up after `wait_timeout`."""
        now = time.monotonic()
        seconds = back_off(error, now - began)
        if isinstance(error, HTTPStatusError):
            # A server that rate-limits is alive, so it gets at least as long as a response may take.
            rate_limited = error.status == 429 or error.retry_after is not None
            limit = max(self.wait_timeout, self._timeout) if rate_limited else self.wait_timeout
            if now - began + (error.retry_after or 0) > limit:
                raise Unreachable(f"{error}. The error does not clear within {limit:.0f} s") from None
        elif now - began > self.wait_timeout:
            raise Unreachable(
                f"{self.name} at {self.url} did not answer for {self.wait_timeout:.0f} s "
                f"({first_line(error)}). Start it with `{self._start_command}`, or correct its address"
            ) from None
        if now - began + seconds > 1 and now - self._logged_at > 30:
            reason = error if isinstance(error, HTTPStatusError) else f"`{self._start_command}` starts it"
            log.info("waiting for %s at %s (%s)", self.name, self.url, reason)
            self._logged_at = now
        return seconds

    @contextmanager
    def _async_client(self) -> Iterator[httpx.AsyncClient]:
        """Lend a client to one request. A shared client would scan all its connections on every request."""
        client = self._idle_clients.pop() if self._idle_clients else httpx.AsyncClient(**self._options)
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    def _request(self, path: str, body: Body, timeout: float | None = None) -> httpx.Request:
        content: dict[str, Any] = {}
        if isinstance(body, SerializedGroup):
            content = {"content": body.to_bytes(), "headers": {"Content-Type": MEDIA_TYPE}}
        elif body is not None:
            content = {"content": to_json(body), "headers": {"Content-Type": "application/json"}}
        seconds = timeout or self._timeout
        limits = httpx.Timeout(seconds, connect=min(10, seconds), pool=None)
        method = "GET" if body is None else "POST"
        return self._client.build_request(method, self.address + path, timeout=limits, **content)

    def _raise_for_status(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        status = response.status_code
        advice = "Check the key" if status in (401, 403) else "Is that the right address?"
        detail = _error_message(response) or f"{status} to {response.request.url.path}. {advice}"
        raise self.status_error(detail, status, _retry_after(response.headers.get("Retry-After")))


def _error_message(response: httpx.Response) -> str | None:
    try:
        body = response.json()
        error = body.get("error") or body
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _retry_after(header: str | None) -> float | None:
    """Convert a `Retry-After` header, which holds either seconds or a date, to seconds from now."""
    try:
        seconds = float(header or "")
    except ValueError:
        date = email.utils.parsedate_tz(header)
        seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
    return max(0.0, seconds) if math.isfinite(seconds) else None


def rollout_api(url: str, wait_timeout: float) -> Service:
    service = Service("the rollout API", url, "distaff api", wait_timeout, API_RESPONSE_SECONDS, run_token())
    service.accept(MEDIA_TYPE)
    return service


def inference_server(url: str, wait_timeout: float, timeout: float, key: str | None = None) -> Service:
    return Service("the inference server", url, "distaff infer --model MODEL", wait_timeout, timeout, key)
