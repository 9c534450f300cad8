"""A client of OpenEnv's WebSocket protocol, in which one connection is one episode.

The `openenv` package has one too, but brings about 70 packages with it, and cannot be installed beside
verifiers.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from environments.ready_made.extras import library
from environments.ready_made.remote import is_loopback


class OpenEnvError(Exception):
    """The server has answered with an error. `problems` are pydantic's, if it is a validation error."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.code, self.problems = data.get("code"), data.get("errors") or []
        details = "".join(f"; {'.'.join(map(str, item['loc']))}: {item['msg']}" for item in self.problems)
        super().__init__(f"{self.code}: {data.get('message')}{details}")


class Session:
    """One episode on the server. A result has `observation`, `reward` and `done`."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    async def call(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(_websockets().ConnectionClosed):  # a full server says why before it hangs up
            await self.connection.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(await self.connection.recv())
        if reply["type"] == "error":
            raise OpenEnvError(reply["data"])
        return reply["data"]

    async def close(self) -> None:
        with suppress(_websockets().ConnectionClosed):
            await self.connection.send(json.dumps({"type": "close"}))
        await self.connection.close()


class Server:
    """Opens sessions. While the server is full, episodes wait in line, and only the first tries again."""

    def __init__(self, url: str) -> None:
        self._url, self._line = url, asyncio.Lock()

    @asynccontextmanager
    async def episode(self, reset: dict[str, Any]) -> AsyncIterator[tuple[Session, dict[str, Any]]]:
        """Yield a new session, and the result of its `reset`."""
        if self._line.locked() or not (opened := await self._open(reset)):
            async with self._line:
                delay = 0.01
                while not (opened := await self._open(reset)):
                    await asyncio.sleep(delay := min(2 * delay, 0.5))
        try:
            yield opened
        finally:
            await opened[0].close()

    async def _open(self, reset: dict[str, Any]) -> tuple[Session, dict[str, Any]] | None:
        # Without pings, a server that is busy with a step is not taken for dead. `worker_timeout` applies.
        connection = await _websockets().connect(
            f"ws{self._url.removeprefix('http')}/ws",
            proxy=None if is_loopback(self._url) else True,
            max_size=64 << 20,
            open_timeout=None,
            ping_interval=None,
        )
        session = Session(connection)
        try:
            return session, await session.call("reset", reset)
        except BaseException as error:
            await session.close()
            if isinstance(error, OpenEnvError) and error.code == "CAPACITY_REACHED":
                return None
            raise


def _websockets() -> Any:
    return library("websockets", "openenv")
