"""The viewer's routes. All of them are GETs, and none changes anything."""

import base64
import contextlib
import hashlib
import logging
import secrets
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles

from envlib.config import loopback_url
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import load_tokenizer
from envlib.runtime.redaction import TOKEN_VARIABLE, run_token
from envlib.types.protocol import Count
from server.http.app import listen, new_app, run_app
from server.http.errors import HttpError
from server.viewer import chart_library
from server.viewer.curves import MOST_POINTS as MOST_POINTS
from server.viewer.curves import Curves, Line, Points
from server.viewer.episodes import GroupDecoder, Json
from server.viewer.evaluations import EvaluationFile
from server.viewer.held_out import Pair, TaskFilter, compare, side_by_side
from server.viewer.index import Filter, Index
from server.viewer.run import OpenRun
from server.viewer.settings import differing_settings, short_names

log = logging.getLogger("distaff")

PAGE = Path(__file__).parent / "page"
# The page inserts model output as text nodes. As a second defence, the browser runs only our scripts.
# The only inline style that is allowed is an empty one, to which plotly.js adds its rules.
_EMPTY = base64.b64encode(hashlib.sha256().digest()).decode()
CSP = (
    f"default-src 'self'; style-src 'self' 'sha256-{_EMPTY}'; img-src data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
GENERATIONS = "X-Distaff-Generations"
"""The response header that has an id of the viewer's process, and then the `generation` of each run."""

_CallNext = Callable[[Request], Awaitable[Response]]


class Viewer:
    """Serves the JSON API for whichever run directory or dump is at one path."""

    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        self.path, self._tokenizer_name = path, tokenizer
        self._run: OpenRun | None = OpenRun(path)
        self._generation, self._run_lock = 0, threading.Lock()
        self._reader_lock = threading.Lock()
        self._reader, self._reader_name, self._notice = GroupDecoder(None), "", ""

    def app(self, others: Sequence["Viewer"] = ()) -> FastAPI:
        """Return the page and its API, for this run and any others that it is compared with."""
        comparison = Comparison([self, *others])
        app = new_app("Distaff viewer", 422, 1, "nothing: the viewer takes no body")
        app.middleware("http")(comparison.add_headers)
        app.exception_handler(DistaffError)(lambda _, error: HttpError(409, str(error)).response())
        runs = {f"/api/runs/{index}": viewer for index, viewer in enumerate(comparison.viewers)}
        for prefix, viewer in ({"/api": self} | runs).items():
            app.get(prefix + "/summary")(viewer.summary)
            app.get(prefix + "/groups")(viewer.groups)
            app.get(prefix + "/groups/{number}")(viewer.group)
            app.get(prefix + "/groups/{number}/{episode}")(viewer.episode)
        app.get("/api/runs")(comparison.runs)
        app.get("/api/settings")(comparison.settings)
        app.get("/api/held-out")(comparison.held_out_tasks)
        app.get("/api/held-out/{place}")(comparison.held_out_task)
        app.get("/plotly/inline-styles")(chart_library.inline_style_ids)
        app.mount("/plotly", StaticFiles(directory=chart_library.folder()))
        app.mount("/", StaticFiles(directory=PAGE, html=True))
        return app

    @property
    def run(self) -> OpenRun:
        if (run := self._run) is None:
            raise HttpError(410, f"{self.path} has been deleted. The page will show the next run there.")
        return run

    @property
    def index(self) -> Index:
        return self.run.index

    def generation(self) -> int:
        """Forget a run that has left the path, open one that has come, and count both kinds of change."""
        with self._run_lock:
            if self._run and not self._run.is_current():
                gone, self._run, self._generation = self._run, None, self._generation + 1
                gone.close()
            if self._run is None:
                with contextlib.suppress(DistaffError, OSError):  # the next run may not have begun
                    self._run, self._generation = OpenRun(self.path), self._generation + 1
            return self._generation

    def summary(self, first_step: int | None = None, last_step: int | None = None) -> Json:
        """Describe the run. The steps limit the curves, whose points then average fewer values."""
        run = self.run
        curves = run.curves(first_step, last_step)
        evaluations, problem = run.evaluations.listing()
        return curves | {
            "name": self.path.resolve().name,
            "model": run.read_model(),
            "supervised": run.supervised,
            "totals": run.index.totals(),
            "players": run.index.players,
            "evaluations": evaluations,
            "sampling": run.source.sampling(),
            "reading": not run.index.caught_up,
            "notice": run.index.error_message or problem or self._notice,
        }

    def groups(self, filters: Annotated[Filter, Query()]) -> Json:
        return self.index.find(filters)

    def group(self, number: Count) -> Json:
        return self.reader().outline(self.run.group(number))

    def episode(self, number: Count, episode: Count) -> list[Json]:
        return self.reader().turns(self.run.group(number), episode)

    def reader(self) -> GroupDecoder:
        """Return the decoder of groups, loading the tokenizer when the run's model is first known."""
        with self._reader_lock:
            run = self.run
            name = self._tokenizer_name or run.model or run.read_model() or "."
            if name != self._reader_name:
                try:
                    self._reader, self._notice = GroupDecoder(load_tokenizer(name)), ""
                except DistaffError as error:
                    self._notice = f"Tokens are shown as ids. Give --tokenizer NAME to read them ({error})"
                    self._reader = GroupDecoder(None)
                self._reader_name = name
            return self._reader


class Comparison:
    """The routes that span all the runs of a page."""

    def __init__(self, viewers: Sequence[Viewer]) -> None:
        self.viewers, self._id = viewers, secrets.token_hex(4)
        self._names = short_names([viewer.path for viewer in viewers])

    async def add_headers(self, request: Request, call_next: _CallNext) -> Any:
        """Add the security headers, and say which runs a response is from. None may come from two."""
        if request.url.path.startswith("/api/"):
            before = self._generations()
            response = await call_next(request)
            if (after := self._generations()) != before:
                response = HttpError(409, "a run was replaced during this request. Ask again").response()
            response.headers[GENERATIONS] = after
        else:
            response = await call_next(request)
        response.headers.update(
            {"Content-Security-Policy": CSP, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
        )
        return response

    def runs(self) -> list[str]:
        return self._names

    def settings(self) -> dict[str, list[str | None]]:
        return differing_settings([viewer.path for viewer in self.viewers])

    def held_out_tasks(self, filters: Annotated[TaskFilter, Query()]) -> Json:
        return compare(self._evaluation(filters.before), self._evaluation(filters.after), filters)

    def held_out_task(self, place: Count, pair: Annotated[Pair, Query()]) -> Json:
        return side_by_side(self._evaluation(pair.before), self._evaluation(pair.after), place)

    def _evaluation(self, name: str) -> EvaluationFile:
        index, _, file = name.partition(":")
        if int(index) >= len(self.viewers):
            raise HttpError(404, f"There is no run {index}: the viewer has {len(self.viewers)}.")
        run = self.viewers[int(index)].run
        run.follow_metrics()
        return run.evaluations.open(file)

    def _generations(self) -> str:
        return " ".join([self._id, *(str(viewer.generation()) for viewer in self.viewers)])


def curves(lines: list[Line]) -> dict[str, Points]:
    """Return each metric's steps and values. In a long run, neighbouring points are averaged."""
    result = Curves()
    result.add(lines)
    return result.points()


def view(
    path: Path, port: int | None, tokenizer: str | None, open_browser: bool, others: Sequence[Path] = ()
) -> None:
    """Serve the page of the run at `path`, and of any `others` beside it, until the process is stopped."""
    viewer = Viewer(path, tokenizer)
    app = viewer.app([Viewer(other, tokenizer) for other in others])
    with listen(port or 0) as listener:
        url = loopback_url(listener.getsockname()[1])
        subject = f"{', '.join(map(str, [path, *others]))} {'are' if others else 'is'}"
        print(f"{subject} at {url} (Ctrl-C stops the viewer, and not a run)", flush=True)
        if run_token():
            print(f"The page asks for a password. Give {TOKEN_VARIABLE}, with any user name", flush=True)
        threading.Thread(target=viewer.reader, daemon=True).start()  # transformers takes seconds to import
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        run_app(app, listener)
