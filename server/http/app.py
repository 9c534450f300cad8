"""Builds and runs a server: the listening socket, the request guard, the error handlers, and uvicorn."""

import errno
import ipaddress
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from envlib.config import LOOPBACK
from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.redaction import TOKEN_VARIABLE, run_token
from server.http.errors import HttpError
from server.http.middleware import OnRefusal, RequestGuardMiddleware

SHORTEST_TOKEN = 16


def new_app(
    title: str, invalid_status: int, max_body_mib: int, setting: str, on_refused_body: OnRefusal | None = None
) -> FastAPI:
    """Create an app with the request guard, OpenAI-style errors, and `/health`.

    `invalid_status` is the status for a body that fails validation. `setting` is the config key of
    `max_body_mib`, which the error for a larger body names.
    """
    app = FastAPI(title=title, docs_url=None, redoc_url=None)
    app.add_middleware(RequestGuardMiddleware, run_token(), max_body_mib, setting, on_refused_body)

    @app.exception_handler(HttpError)
    async def refuse(request: Request, error: HttpError) -> Response:
        return error.response()

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"][1:]) or "body"
        return HttpError(invalid_status, f"{field}: {problem['msg']}", field).response()

    @app.exception_handler(UnicodeEncodeError)
    async def refuse_text(request: Request, error: UnicodeEncodeError) -> Response:
        return HttpError(400, "the body has text that is not valid Unicode").response()

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return HttpError(500, f"{type(error).__name__}: {first_line(error)}").response()

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def check_host(host: str) -> None:
    """Refuse to serve beyond loopback unless a long enough token is set."""
    if not ipaddress.ip_address(host).is_loopback and len(run_token() or "") < SHORTEST_TOKEN:
        raise DistaffError(
            f"other machines can reach {host}, so a server there needs a token. Give every process of the "
            f"run the same {TOKEN_VARIABLE}, of {SHORTEST_TOKEN} characters or more: `openssl rand -hex 16`"
        )


def listen(port: int, host: str = LOOPBACK) -> socket.socket:
    """Bind the port, or a free one for 0. Call this before slow loading, so that a clash shows at once."""
    check_host(host)
    # asyncio turns Nagle's algorithm off only if the protocol is named. With it on, responses stall 40 ms.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen(2048)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use. Choose another, or stop what holds it"
        else:
            message = f"port {port} of {host} cannot be used ({error.strerror}). Choose another"
        raise DistaffError(message) from None
    return listener


def run_app(app: FastAPI, listener: socket.socket, on_stop: Callable[[], None] | None = None) -> None:
    """Serve until SIGINT or SIGTERM, and call `on_stop` after the last request.

    Uvicorn then raises the signal again, so after SIGTERM no code of the caller runs, not even a `finally`.
    """

    class Server(uvicorn.Server):
        async def main_loop(self) -> None:
            heartbeat.beat_on_event_loop()
            await super().main_loop()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            if on_stop:
                on_stop()

    # Clients drop an idle connection after 5 s. A longer timeout here avoids a race to close it.
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=2)
    Server(config).run([listener])
