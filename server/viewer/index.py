"""A temporary index of every group's rewards and text, so that filters stay fast in a long run."""

import json
import sqlite3
import threading
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field

from envlib.runtime.errors import first_line
from envlib.types.group import ScoredDataGroup
from server.viewer.chats import messages_of
from server.viewer.sources import Entry, Source

PAGE_SIZE = 50
PREVIEW_CHARS = 1000
POLL_SECONDS = 1.0

_SCHEMA = """
CREATE TABLE groups (id INTEGER PRIMARY KEY, env TEXT, key TEXT, step INTEGER, state TEXT, mean REAL,
    episodes INTEGER, rewards TEXT, errors INTEGER, preview TEXT, player TEXT);
-- The counts are read from this index, which is far smaller than the table with its previews.
CREATE INDEX groups_by_state ON groups (env, state, episodes);
CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT);
"""
_ORDER_BY = {"newest": "id DESC", "oldest": "id", "best": "mean DESC, id", "worst": "mean NULLS LAST, id"}


class Filter(BaseModel):
    """The query parameters of `/api/groups`. `least` and `most` bound a group's mean reward."""

    id: int | None = Field(None, ge=0, lt=2**31)
    task: str | None = None
    """The key of a task, which selects all its groups, such as those of its players."""
    player: str | None = None
    env: str | None = None
    state: str | None = None
    first_step: int | None = Field(None, ge=0, lt=2**31)
    last_step: int | None = Field(None, ge=0, lt=2**31)
    least: float | None = None
    most: float | None = None
    text: str | None = None
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    page: int = Field(0, ge=0, lt=2**31)


class Index:
    """Indexes a source's groups in a background thread, so the page opens before a long run is read."""

    def __init__(self, source: Source) -> None:
        self._source, self._lock, self._closed = source, threading.Lock(), threading.Event()
        self._db = sqlite3.connect("", check_same_thread=False)  # a temporary file, deleted on exit
        self._db.row_factory = sqlite3.Row
        self._db.executescript(_SCHEMA)
        self.caught_up, self.error_message = False, ""
        self.players: list[str] = []
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def find(self, filters: Filter) -> dict[str, Any]:
        """Return one page of the groups that pass the filters, and the number of all that do."""
        text = filters.text and filters.text.casefold()
        conditions = {
            "id = ?": filters.id,
            "instr(key || '.', ? || '.') = 1": filters.task,
            "player = ?": filters.player,
            "env = ?": filters.env,
            "state = ?": filters.state,
            "step >= ?": filters.first_step,
            "step <= ?": filters.last_step,
            "mean >= ?": filters.least,
            "mean <= ?": filters.most,
            "(SELECT instr(text, ?) FROM texts WHERE texts.id = groups.id)": text,
        }
        active = {condition: value for condition, value in conditions.items() if value not in (None, "")}
        query = f"SELECT id FROM groups WHERE {' AND '.join(active) or 1} ORDER BY {_ORDER_BY[filters.order]}"
        with self._lock:
            cursor = self._db.cursor()
            cursor.row_factory = None  # tuples are faster to build, and every group may match
            matches = cursor.execute(query, list(active.values())).fetchall()
            shown = [
                self._db.execute("SELECT * FROM groups WHERE id = ?", match).fetchone()
                for match in matches[filters.page * PAGE_SIZE :][:PAGE_SIZE]
            ]
        groups = [dict(row) | {"rewards": json.loads(row["rewards"])} for row in shown]
        return {"total": len(matches), "page_size": PAGE_SIZE, "groups": groups}

    def totals(self) -> list[dict[str, Any]]:
        """Count the groups and episodes of each environment in each state."""
        query = "SELECT env, state, count(*) AS groups, sum(episodes) AS episodes FROM groups GROUP BY 1, 2"
        with self._lock:
            return list(map(dict, self._db.execute(query)))

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                for entry in self._source.updates():
                    if self._closed.is_set():
                        break
                    self._add(entry)
                self.error_message = ""
            except Exception as error:  # the page shows the error beside the groups read so far
                self.error_message = first_line(error)
            self.caught_up = True
            self._closed.wait(POLL_SECONDS)

    def _add(self, entry: Entry) -> None:
        with self._lock:
            if (metadata := entry.metadata) is None:
                update = "UPDATE groups SET step = ?, state = ? WHERE id = ?"
                self._db.execute(update, [entry.step, entry.state, entry.id])
                return
            rewards, text = list(metadata.rewards().values()), "\n".join(_texts(metadata)).casefold()
            mean, preview = fmean(rewards) if rewards else None, _preview(metadata)
            task = [entry.id, metadata.env, metadata.key, entry.step, entry.state]
            result = [mean, len(rewards), json.dumps(rewards), len(metadata.errors), preview, metadata.player]
            self._db.execute("INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", task + result)
            if metadata.player and metadata.player not in self.players:
                self.players = sorted([*self.players, metadata.player])
            self._db.execute("INSERT INTO texts VALUES (?, ?)", [entry.id, _storable(text)])


def _messages(metadata: ScoredDataGroup) -> list[dict[str, Any]]:
    return [message for chat in metadata.messages or [] for message in messages_of(chat)]


def _texts(metadata: ScoredDataGroup) -> list[str]:
    """Return the group's searchable texts. A message that several samples share appears once."""
    contents = (str(message.get("content") or "") for message in _messages(metadata))
    return [*dict.fromkeys(contents), *metadata.errors]


def _preview(metadata: ScoredDataGroup) -> str:
    """Return the start of the first sample's last user message, or of an error if there is no sample."""
    first_sample = messages_of(metadata.messages[0]) if metadata.messages else []
    return preview_of(first_sample or messages_of(metadata.errors[:1]))


def preview_of(chat: list[dict[str, Any]]) -> str:
    """Return the start of a chat's last user message, on one line."""
    user_messages = [message for message in chat if message.get("role") == "user"] or chat
    text = str(user_messages[-1].get("content")) if user_messages else ""
    return _storable(" ".join(text[: 2 * PREVIEW_CHARS].split())[:PREVIEW_CHARS])


def _storable(text: str) -> str:
    """Replace lone surrogates, which SQLite cannot store."""
    return text.encode(errors="replace").decode()
