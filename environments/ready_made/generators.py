"""reasoning-gym's generators: their settings, levels and graders, and a split that shares no question."""

import dataclasses
import functools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from environments.ready_made.extras import library
from environments.ready_made.global_random import GlobalRandom
from envlib import DistaffError, Split, fingerprint

MAX_DRAWS = 300
"""After this many draws in a row without a usable question, a generator is taken to have no more."""
_ITEMS = 2**31
_SMALL_SIZES = {"acre": 5, "gsm_symbolic": 1, "list_functions": 1, "word_ladder": 1}
"""These prepare `size` items in advance, or limit `size`, so each draw builds a small dataset of its own.
`acre` needs five items to have all of its kinds."""


@dataclass(frozen=True)
class Problem:
    """One task. `entry` is the library's dict of `question`, `answer` and `metadata`."""

    id: str
    generator: str
    level: int | None
    entry: dict[str, Any]


def gym(module: str = "") -> Any:
    return library(f"reasoning_gym{module}", "reasoning-gym")


class Generator:
    """One generator with its options. A question is held out if its hash is below the share `held_out`.

    The library seeds item i with `seed + i`, and easy settings have few questions, so neither other seeds nor
    other indices would keep the splits apart.
    """

    def __init__(self, name: str, options: dict[str, Any], held_out: float) -> None:
        self.name, self._options, self._held_out = name, options, held_out
        known = {key: value for key, value in gym(".factory").DATASETS.items() if key != "composite"}
        if name not in known:
            raise DistaffError(f"env.task: there is no generator '{name}'. There are: {', '.join(known)}")
        fields = [field.name for field in dataclasses.fields(known[name][1])]
        fields = [field for field in fields if field not in ("seed", "size")]
        if unknown := sorted(options.keys() - set(fields)):
            raise DistaffError(f"{name} has no option '{unknown[0]}'. It has: {', '.join(fields)}")
        self._datasets: dict[int | None, Any] = {}

    def level_count(self) -> int:
        """Return the number of levels in the generator's curriculum."""
        if not gym(".factory").has_curriculum(self.name):
            raise DistaffError(f"{self.name} has no curriculum, so it takes no env.level or env.curriculum")
        attributes = gym(".factory").create_curriculum(self.name).attributes.values()
        return max((len(attribute.levels) for attribute in attributes), default=1)

    def problem(self, split: Split, level: int | None, seed: str) -> Problem | None:
        """Draw a problem of a split, or return `None` if the generator seems to have none."""
        return next(self.problems(split, level, seed), None)

    def problems(self, split: Split, level: int | None, seed: str) -> Iterator[Problem]:
        """Yield problems of a split with distinct questions, until the generator seems to have no more."""
        rng, seen, misses = random.Random(f"{self.name}/{split}/{seed}"), set(), 0
        while misses < MAX_DRAWS:
            number, misses = rng.randrange(_ITEMS), misses + 1
            entry = self._entry(level, number)
            digest = fingerprint(entry["question"])
            if (int.from_bytes(digest[:8]) < self._held_out * 2**64) == (
                split == "eval"
            ) and digest not in seen:
                seen.add(digest)
                misses = 0
                at_level = "" if level is None else f"@{level}"
                yield Problem(f"{self.name}{at_level}/{number}", self.name, level, entry)

    def _entry(self, level: int | None, number: int) -> dict[str, Any]:
        with GlobalRandom(number).active():
            if size := _SMALL_SIZES.get(self.name):
                return _dataset(self.name, self._options, level, number)[number % size]
            if level not in self._datasets:
                self._datasets[level] = _dataset(self.name, self._options, level, 0)
            return self._datasets[level][number]

    def grader(self, problem: Problem) -> "functools.partial[float]":
        """Return a function from an answer to the library's score, which can be sent to a worker process."""
        return functools.partial(_score, self.name, json.dumps(self._options), problem.level, problem.entry)


def _dataset(name: str, options: dict[str, Any], level: int | None, seed: int) -> Any:
    factory, values = (
        gym(".factory"),
        options | {"seed": seed, "size": _SMALL_SIZES.get(name, _ITEMS)},
    )
    try:
        if level is None:
            return factory.create_dataset(name, **values)
        curriculum = factory.create_curriculum(name)
        curriculum.set_global_level(level)
        for attribute in curriculum.attributes.values():
            for key in ("field_name", "lower_field_name", "upper_field_name"):
                if (field := getattr(attribute, key, None)) in options:
                    raise DistaffError(f"the level of {name} sets {field}, so it cannot be an option too")
        return factory.DATASETS[name][0](config=curriculum.generate_configuration(values))
    except (AssertionError, TypeError, ValueError) as error:  # how the library refuses a setting
        at_level = "" if level is None else f" at level {level}"
        raise DistaffError(f"{name} refuses its settings{at_level}: {error}") from None


@functools.cache
def _grading_dataset(name: str, options: str, level: int | None) -> Any:
    return _dataset(name, json.loads(options), level, 0)


def _score(name: str, options: str, level: int | None, entry: dict[str, Any], answer: str | None) -> float:
    return float(_grading_dataset(name, options, level).score_answer(answer, entry))
