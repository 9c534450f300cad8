"""A replay's position in its dump, which is valid only while the groups before it stay the same."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from envlib.data.fingerprints.digests import row_bytes
from envlib.storage.changes import Change
from envlib.storage.dumps import read_dump
from envlib.storage.history import RUN, DumpPosition, History, history_lock
from envlib.storage.run_dir import checkpoint_step, list_checkpoints, read_metrics
from envlib.types.group import ScoredDataGroup


class DumpReader:
    """Iterates over the line numbers and groups of a dump, from where the checkpoint of `step` left off.

    The position counts groups, so it survives appended groups and a new `groups_per_step`.

    Attributes:
        changes: Not empty if the groups before the position are not those that the run trained on.
    """

    def __init__(self, dump: Path, run_dir: Path, step: int, groups_per_step: int) -> None:
        self._run_dir, self._step, self._digest, self._count = run_dir, step, hashlib.sha256(), 0
        self._groups = self._read(dump)
        if saved := History.read(run_dir).dump.get(step):
            for _ in itertools.islice(self._groups, saved.groups):
                pass
        else:  # The first release recorded no position, but its metrics count the groups.
            counts = {line["step"]: line.get("train/groups") for line in read_metrics(run_dir)}
            trained = sum(int(counts.get(earlier + 1) or groups_per_step) for earlier in range(step))
            for _ in itertools.islice((group for _, group in self._groups if group.has_signal()), trained):
                pass
        self.mark()
        self.changes: list[Change] = []
        if saved and saved != self._position:
            text = f"the data changed (the first {saved.groups} groups of {dump}, which were trained on)"
            self.changes.append(Change(str(dump), saved.digest, self._position.digest, "refused", text))

    def __iter__(self) -> Iterator[tuple[int, ScoredDataGroup]]:
        return self._groups

    def mark(self) -> None:
        """Note that the groups so far are the ones that the next `save` covers."""
        self._position = DumpPosition(groups=self._count, digest=self._digest.hexdigest()[:16])

    def save(self, step: int) -> None:
        """Record the marked position for the checkpoint of `step`, before that checkpoint is written."""
        kept = set(map(checkpoint_step, list_checkpoints(self._run_dir)))
        with history_lock(self._run_dir):
            history = History.read(self._run_dir)
            history.dump = {old: position for old, position in history.dump.items() if old in kept}
            history.dump[step] = self._position
            history.changes += [{"after_step": self._step, "part": RUN} | c.entry() for c in self.changes]
            history.write(self._run_dir)
        self.changes = []

    def _read(self, dump: Path) -> Iterator[tuple[int, ScoredDataGroup]]:
        for line, _, group in read_dump(dump):
            self._digest.update(row_bytes(group.model_dump(exclude_defaults=True)))
            self._count += 1
            yield line, group
