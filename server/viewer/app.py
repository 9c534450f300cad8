"""The viewer's routes. All of them are GETs, and none changes anything."""

import logging
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles

from envlib.config import loopback_url
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import load_tokenizer
from envlib.runtime.redaction import TOKEN_VARIABLE, run_token
from envlib.types.group import ScoredDataGroup
from envlib.types.protocol import Count
from server.http.app import listen, new_app, run_app
from server.http.errors import HttpError
from server.viewer.curves import MOST_POINTS as MOST_POINTS
from server.viewer.curves import Curves, Line, Points
from server.viewer.episodes import GroupDecoder, Json
from server.viewer.index import Filter, Index
from server.viewer.sources import open_source

log = logging.getLogger("distaff")

PAGE = Path(__file__).parent / "page"
# The page inserts model output as text nodes. As a second defence, the browser runs only our scripts.
CSP = "default-src 'self'; img-src data:; object-src 'none'; base-uri 'none'; frame-ancestors 'none'"


class Viewer:
    """Serves the page and its JSON API for one run directory or dump."""

    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        self._path, self._tokenizer_name = path, tokenizer
        self._source = open_source(path)
        self.index = Index(self._source)
        self._reader_lock = threading.Lock()
        self._curves, self._curves_lock = Curves(), threading.Lock()
        self._reader: GroupDecoder | None = None
        self._notice = ""
        self._group = lru_cache(maxsize=4)(self._read_group)

    def app(self) -> FastAPI:
        app = new_app("Distaff viewer", 422, 1, "nothing: the viewer takes no body")
        app.middleware("http")(_add_security_headers)
        app.exception_handler(DistaffError)(lambda _, error: HttpError(409, str(error)).response())
        app.get("/api/summary")(self.summary)
        app.get("/api/groups")(self.groups)
        app.get("/api/groups/{number}")(self.group)
        app.get("/api/groups/{number}/{episode}")(self.episode)
        app.mount("/", StaticFiles(directory=PAGE, html=True))
        return app

    def summary(self) -> Json:
        with self._curves_lock:
            replaced, lines = self._source.new_metrics()
            self._curves = Curves() if replaced else self._curves
            self._curves.add(lines)
            step, points = self._curves.last.get("step"), self._curves.points()
        return {
            "name": self._path.resolve().name,
            "model": self._source.model(),
            "step": step,
            "curves": points,
            "totals": self.index.totals(),
            "sampling": self._source.sampling(),
            "reading": not self.index.caught_up,
            "notice": self.index.error_message or self._notice,
        }

    def groups(self, filters: Annotated[Filter, Query()]) -> Json:
        return self.index.find(filters)

    def group(self, number: Count) -> Json:
        return self.reader().outline(self._group(number))

    def episode(self, number: Count, episode: Count) -> list[Json]:
        return self.reader().turns(self._group(number), episode)

    def reader(self) -> GroupDecoder:
        """Return the decoder of groups, loading the tokenizer on first use."""
        with self._reader_lock:
            if self._reader is None:
                try:
                    name = self._tokenizer_name or self._source.model() or "."
                    self._reader = GroupDecoder(load_tokenizer(name))
                except DistaffError as error:
                    self._notice = f"Tokens are shown as ids. Give --tokenizer NAME to read them ({error})"
                    self._reader = GroupDecoder(None)
        return self._reader

    def _read_group(self, number: int) -> ScoredDataGroup:
        if (group := self._source.group(number)) is None:
            message = "This group has no tokens: it was refused, or api.keep_steps has deleted them."
            raise HttpError(404, message)
        return group


def curves(lines: list[Line]) -> dict[str, Points]:
    """Return each metric's steps and values. In a long run, neighbouring points are averaged."""
    result = Curves()
    result.add(lines)
    return result.points()


async def _add_security_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Any:
    response = await call_next(request)
    response.headers.update(
        {"Content-Security-Policy": CSP, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    )
    return response


def view(path: Path, port: int | None, tokenizer: str | None, open_browser: bool) -> None:
    viewer = Viewer(path, tokenizer)
    with listen(port or 0) as listener:
        url = loopback_url(listener.getsockname()[1])
        print(f"{path} is at {url} (Ctrl-C stops the viewer, and not a run)", flush=True)
        if run_token():
            print(f"The page asks for a password. Give {TOKEN_VARIABLE}, with any user name", flush=True)
        threading.Thread(target=viewer.reader, daemon=True).start()  # transformers takes seconds to import
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        run_app(viewer.app(), listener)
