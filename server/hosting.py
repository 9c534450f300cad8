"""What both servers share: a loopback socket, uvicorn, and one shape for errors."""

import errno
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from envlib.errors import DistaffError, first_line

_ERROR_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    409: "ConflictError",
    500: "InternalServerError",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, _ERROR_TYPES[400])
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


def new_app(title: str, invalid_status: int) -> FastAPI:
    """An app that has `/health`, and reports errors in OpenAI's shape."""
    app = FastAPI(title=title, docs_url=None, redoc_url=None)

    @app.exception_handler(HttpError)
    async def refuse(request: Request, error: HttpError) -> JSONResponse:
        return JSONResponse(error.body(), error.status)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"][1:]) or "body"
        return await refuse(request, HttpError(invalid_status, f"{field}: {problem['msg']}", field))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> JSONResponse:
        return await refuse(request, HttpError(500, f"{type(error).__name__}: {first_line(error)}"))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def listen(port: int) -> socket.socket:
    """Take the port before any slow loading, so that a clash shows at once. 0 takes a free one."""
    # asyncio turns Nagle's algorithm off only if the protocol is named; with it on, replies stall 40 ms.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1", port))
        listener.listen(2048)
    except OSError as error:
        listener.close()
        problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise DistaffError(f"port {port} {problem}. Choose another, or stop what holds it") from None
    return listener


def run_app(app: FastAPI, listener: socket.socket) -> None:
    # Clients drop an idle connection after 5 s. Outlasting them avoids a race to close it.
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
