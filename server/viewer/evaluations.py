"""Reads the held-out episodes of a run: those that it kept itself, and those of `distaff eval`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from envlib.env.transcripts import plain_message
from envlib.runtime.errors import DistaffError
from envlib.runtime.unicode_text import well_formed
from envlib.storage.dumps import dump_settings
from envlib.storage.held_out import HELD_OUT, read_header, step_files
from envlib.storage.journal import NEWEST_LINE_FORMAT, settings_path
from envlib.storage.run_dir import EVALUATIONS, checkpoint_step
from server.http.errors import HttpError
from server.viewer.chats import messages_of, split_reply
from server.viewer.curves import Line
from server.viewer.episodes import Json
from server.viewer.index import preview_of


class Evaluations:
    """Lists and opens the evaluations of one run. An evaluation's id is its file's path within the run."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._logged: dict[int, Line] = {}
        """The lines of `metrics.jsonl` that have an evaluation, by the step at which it began."""
        # The second argument of each is the file's state, so that a changed file is read again.
        self._header = lru_cache(maxsize=1024)(lambda path, _: read_header(path))
        self._file = lru_cache(maxsize=4)(lambda path, _: EvaluationFile(path))

    def add_metrics(self, lines: Iterable[Line], replaced: bool) -> None:
        logged = {
            int(line["step"] - line.get("eval/staleness", 0)): line for line in lines if "time/eval" in line
        }
        self._logged = logged if replaced else self._logged | logged

    def listing(self) -> tuple[list[Json], str]:
        """Describe each evaluation, oldest first. Also return why a file was left out, if one is damaged."""
        found, problem = [], ""
        for folder, describe in [(HELD_OUT, self._own), (EVALUATIONS, self._of_checkpoint)]:
            for path in step_files(self._run_dir / folder, "*.jsonl"):
                try:
                    if about := describe(path):
                        found.append(about | {"id": path.relative_to(self._run_dir).as_posix()})
                except FileNotFoundError:  # the run has just deleted it
                    continue
                except DistaffError as error:
                    problem = str(error)
        return sorted(found, key=lambda about: (about["step"], about["file"] or "", about["env"])), problem

    def open(self, name: str) -> "EvaluationFile":
        if name not in {about["id"] for about in self.listing()[0]}:
            raise HttpError(404, f"The run does not have the evaluation {name}. Choose another.")
        return self._file(path := self._run_dir / name, _state(path))

    def _own(self, path: Path) -> Json | None:
        """Describe a file of the run, unless a resume has taken its evaluation out of the metrics."""
        header = self._header(path, _state(path))
        line = self._logged.get(header.step, {})
        if not line or any(line.get(f"eval/{header.env}/{k}") != v for k, v in header.metrics.items()):
            return None
        return {"env": header.env, "step": line["step"], "file": None, "changed": _state(path)[1] // 1000}

    def _of_checkpoint(self, path: Path) -> Json:
        env, step = dump_settings(path).get("env", path.stem), checkpoint_step(path.parent)
        return {"env": env, "step": step, "file": path.name, "changed": _state(path)[1] // 1000}


@dataclass
class Task:
    """What an evaluation's file says of one task, without the text of its episodes."""

    place: int
    id: Any
    digest: str | None
    preview: str = ""
    rewards: list[float] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each of its episodes begins in the file."""

    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None


class EvaluationFile:
    """An index of the episodes in one file, whose text is read on demand."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_header = path, path.parent.parent.name == HELD_OUT
        header = read_header(path) if self._has_header else None
        digests = header.task_digests if header else _evaluated_digests(path)
        self.tasks: dict[int, Task] = {}
        for number, offset, entry in self._entries():
            try:
                place = entry["place"]
                digest = digests[place] if place < len(digests) else None
                task = self.tasks.setdefault(place, Task(place, well_formed(entry["id"]), digest))
                task.preview = task.preview or preview_of(next(iter(_chats(entry).values()), []))
                task.rewards += [] if "error" in entry else [float(entry["reward"])]
                task.offsets.append(offset)
            except (LookupError, TypeError, ValueError, AttributeError):
                raise DistaffError(f"{path}, line {number} is not an episode. Delete that line") from None
        self.kept = sum(len(task.offsets) for task in self.tasks.values())
        self.sampled = header.episodes if header else self.kept
        self._by_digest = {task.digest: task for task in self.tasks.values() if task.digest}

    def counterpart(self, task: Task) -> Task | None:
        """Return the same task as one of another evaluation, whose data may differ."""
        own = self.tasks.get(task.place)
        if own and own.id == task.id and (own.digest == task.digest or not (own.digest and task.digest)):
            return own
        return self._by_digest.get(task.digest or "")

    def containing(self, text: str) -> set[int]:
        """Return the places of the tasks whose id, chats, outputs or errors contain a text."""
        text, places = text.casefold(), set()
        for _, _, entry in self._entries():
            texts = [entry.get(name) for name in ("id", "output", "answer", "error")]
            texts += [message["content"] for chat in _chats(entry).values() for message in chat]
            if any(text in str(one).casefold() for one in texts if one is not None):
                places.add(entry["place"])
        return places

    def episodes(self, task: Task) -> list[Json]:
        episodes = []
        with self._path.open("rb") as file:
            for offset in task.offsets:
                file.seek(offset)
                entry = json.loads(file.readline())
                chats = {player: list(map(split_reply, chat)) for player, chat in _chats(entry).items()}
                episodes.append(well_formed({"sample": 0} | entry | {"chats": chats, "messages": None}))
        return sorted(episodes, key=lambda episode: episode["sample"])

    def _entries(self) -> Iterator[tuple[int, int, Json]]:
        """Yield each episode's line number, offset and fields. `distaff eval` may be writing the last."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (self._has_header and number == 1) or not line.strip() or not line.endswith(b"\n"):
                    continue
                try:
                    entry = json.loads(line)
                    newer = entry.get("format", 1) > NEWEST_LINE_FORMAT
                except (ValueError, AttributeError, TypeError):
                    raise DistaffError(f"{self._path}, line {number} is damaged. Delete that line") from None
                if newer:
                    raise DistaffError(f"{self._path} has format {entry['format']}, newer than this Distaff")
                yield number, file.tell() - len(line), entry


def _chats(entry: Json) -> dict[str, list[Json]]:
    """Return an episode's plain messages by player. A prediction has one chat, as the environment gave it."""
    if "chats" in entry:
        return entry["chats"]
    return {"": list(map(plain_message, messages_of(entry["messages"])))} if "messages" in entry else {}


def _evaluated_digests(predictions: Path) -> list[str]:
    try:
        return list(json.loads(settings_path(predictions).read_bytes())["inputs"]["data"]["evaluated"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
