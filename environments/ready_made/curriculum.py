"""A curriculum: the level of each generator rises once its recent groups score well enough."""

import logging
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, ValidationError

from envlib import DistaffError, atomic_write

log = logging.getLogger("distaff")


class _Progress(BaseModel):
    level: int
    rewards: dict[int, float] = {}
    """The mean rewards of the latest groups at this level, by ticket, so that none counts twice."""


class _State(BaseModel):
    format: int = 1
    generators: dict[str, _Progress] = {}


class Curriculum:
    """The current level among each generator's `levels`. The state is saved to `file`, if there is one."""

    def __init__(self, levels: dict[str, range], window: int, threshold: float, file: Path | None) -> None:
        self._levels, self._window, self._threshold, self._file = levels, window, threshold, file
        try:
            is_saved = file is not None and file.exists()
            self._state = _State.model_validate_json(file.read_bytes()) if file and is_saved else _State()
        except ValidationError:
            raise DistaffError(f"{file} is damaged. Delete it to start the curriculum again") from None
        if self._state.format > 1:
            raise DistaffError(f"{file} has format {self._state.format}, which is too new. Upgrade Distaff")
        for name, allowed in levels.items():
            progress = self._state.generators.setdefault(name, _Progress(level=allowed[0]))
            progress.level = min(max(progress.level, allowed[0]), allowed[-1])

    def level(self, name: str) -> int:
        return self._state.generators[name].level

    def observe(self, name: str, level: int, ticket: int, reward: float) -> None:
        """Count a group's mean reward. A group that began at an earlier level says nothing of this one."""
        progress = self._state.generators[name]
        if level != progress.level or level == self._levels[name][-1]:
            return
        progress.rewards = dict(sorted((progress.rewards | {ticket: reward}).items())[-self._window :])
        if len(progress.rewards) == self._window and fmean(progress.rewards.values()) >= self._threshold:
            progress.level, progress.rewards = level + 1, {}
            log.info("%s rises to level %d", name, progress.level)
        if self._file:
            with atomic_write(self._file) as file:
                file.write(self._state.model_dump_json())
