"""What the viewer has read of one run, and how it notices that another run has taken the path."""

import os
import threading
from functools import lru_cache
from pathlib import Path

from envlib.runtime.errors import DistaffError
from envlib.storage.run_dir import SFT_HELD_OUT, SFT_SAMPLES, STORE
from envlib.types.group import ScoredDataGroup
from server.http.errors import HttpError
from server.viewer.curves import Curves
from server.viewer.episodes import Json
from server.viewer.evaluations import Evaluations
from server.viewer.index import Index
from server.viewer.sources import OfflineRunSource, open_source

HEAD_BYTES = 1 << 16
"""How much of a dump is compared, to notice that it was overwritten in place."""


class OpenRun:
    """The source, the index, the curves and the evaluations of one run. None of them outlives that run."""

    def __init__(self, path: Path) -> None:
        self._identity = _Identity(path)  # first, so that a replacement while the rest opens is noticed
        try:
            self.source = open_source(path)
        except Exception:
            self._identity.close()
            raise
        self.supervised = isinstance(self.source, OfflineRunSource) or path.name in (
            SFT_SAMPLES,
            SFT_HELD_OUT,
        )
        self.index, self.evaluations = Index(self.source), Evaluations(path)
        self._curves, self._curves_lock = Curves(), threading.Lock()
        self.model: str | None = None
        """The last result of `read_model`."""
        self.group = lru_cache(maxsize=4)(self._read_group)

    def is_current(self) -> bool:
        """Whether the path still holds this run."""
        return self._identity.is_unchanged()

    def close(self) -> None:
        self.index.close()
        self._identity.close()

    def read_model(self) -> str | None:
        """Return the run's model, which is unknown until a trainer has registered."""
        self.model = self.source.model()
        return self.model

    def follow_metrics(self) -> None:
        """Read the lines that `metrics.jsonl` has gained. A resumed trainer rewrites the whole file."""
        with self._curves_lock:
            replaced, lines = self.source.new_metrics()
            self._curves = Curves() if replaced else self._curves
            self._curves.add(lines)
            self.evaluations.add_metrics(lines, replaced)

    def curves(self, first_step: int | None, last_step: int | None) -> Json:
        """Return the last step, and the curves between two steps with the number of values in each point."""
        self.follow_metrics()
        with self._curves_lock:
            shown = self._curves.between(first_step, last_step)
            return {"step": self._curves.last.get("step"), "curves": shown.points(), "widths": shown.widths()}

    def _read_group(self, number: int) -> ScoredDataGroup:
        if (group := self.source.group(number)) is None:
            message = "This group has no tokens: it was refused, or api.keep_steps has deleted them."
            raise HttpError(404, message)
        return group


class _Identity:
    """Tells a run from a later one at the same path, by the files that a run never replaces.

    The files are held open, because the system would otherwise give their inodes to the next run's files.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._head = path, b""
        self._held = {one: _hold(one) for one in (path, path / STORE, path / SFT_SAMPLES)}
        self.is_unchanged()

    def is_unchanged(self) -> bool:
        try:
            return all(_is_held(*pair) for pair in self._held.items()) and self._keeps_its_head()
        except OSError:
            return False

    def close(self) -> None:
        for descriptor in self._held.values():
            if descriptor is not None:
                os.close(descriptor)

    def _keeps_its_head(self) -> bool:
        if not self._path.is_file():
            return True
        with self._path.open("rb") as file:
            before, self._head = self._head, file.read(HEAD_BYTES)
        return self._head.startswith(before)


def _hold(path: Path) -> int | None:
    # Closing an ordinary descriptor would release the locks that SQLite holds on the file in this process.
    try:
        return os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DistaffError(f"{path} cannot be opened: {error.strerror}") from None


def _is_held(path: Path, descriptor: int | None) -> bool:
    return not path.exists() if descriptor is None else os.path.samestat(path.stat(), os.fstat(descriptor))
