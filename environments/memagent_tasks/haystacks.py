"""Builds documents of any length from raw HotpotQA, by hiding a question's paragraphs among distractors."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from environments.memagent_tasks.questions import (
    COLUMNS,
    ID_FIELDS,
    Question,
    join_paragraphs,
    paragraphs_of,
    question_of,
)
from environments.memagent_tasks.supporting_facts import supporting_facts
from envlib import DistaffError, Spool, Spooled, read_rows


@dataclass(frozen=True, eq=False)
class Haystack:
    """A document of `length` paragraphs, assembled from `pool` each time that it is read."""

    pool: Sequence[Spooled]
    relevant: Sequence[int]
    """The indices in `pool` of the question's own paragraphs."""
    length: int
    seed: str
    facts: Mapping[int, str] = field(default_factory=dict)
    """The supporting facts of those paragraphs, by the same indices, if they were asked for."""

    def __deepcopy__(self, memo: object) -> Self:
        """Episodes share a haystack, which never changes. Its pool is large, and its chunks are cached."""
        return self

    def read(self) -> str:
        return join_paragraphs(self.paragraphs())

    def paragraphs(self) -> list[str]:
        return [self.pool[index].read() for index in self.indices()]

    def indices(self) -> list[int]:
        """Return the index in `pool` of each paragraph, in the document's order."""
        rng, relevant = random.Random(self.seed), set(self.relevant)
        # A draw of `length` paragraphs leaves enough distractors, even if it includes every relevant one.
        drawn = rng.sample(range(len(self.pool)), self.length)
        distractors = [index for index in drawn if index not in relevant]
        indices = [*self.relevant, *distractors[: self.length - len(relevant)]]
        rng.shuffle(indices)
        return indices


class Haystacks:
    """The first `count` questions of a file. Every distinct paragraph of the file can be a distractor.

    With `supporting_only`, a question keeps only its supporting paragraphs as its own.
    """

    def __init__(self, source: str, count: int | None, seed: int, supporting_only: bool = False) -> None:
        self._source, self._seed = source, seed
        self._pool: list[Spooled] = []
        self._rows: list[tuple[str, str | int, str, tuple[str, ...], dict[int, str], list[int]]] = []
        spool, pool_indices = Spool(), dict[bytes, int]()
        columns = (*COLUMNS, "supporting_facts") if supporting_only else COLUMNS
        for index, row in enumerate(read_rows(source, columns)):
            if not (paragraphs := paragraphs_of(row)):
                raise row.error("context is one text, but building documents needs raw HotpotQA's paragraphs")
            relevant = []
            for paragraph in paragraphs:
                digest = hashlib.sha256(paragraph.encode(errors="surrogatepass")).digest()
                relevant.append(pool_indices.setdefault(digest, len(pool_indices)))
                if len(pool_indices) > len(self._pool):
                    self._pool.append(spool.put(paragraph))
            if count is None or index < count:
                by_place = supporting_facts(row) if supporting_only else {}
                facts = {relevant[place]: fact for place, fact in by_place.items()}
                distinct = list(dict.fromkeys(facts or relevant))
                self._rows.append((row.where, row.id(index, *ID_FIELDS), *question_of(row), facts, distinct))

    def of_length(self, length: int) -> list[Question]:
        """Return the questions with documents of `length` paragraphs. Raises if that length is impossible."""
        if length > len(self._pool):
            raise DistaffError(
                f"{self._source} has {len(self._pool):,} distinct paragraphs, too few for {length:,} "
                "documents. Ask for fewer, or give a larger file"
            )
        where, *_, longest = max(self._rows, key=lambda row: len(row[-1]))
        if length < len(longest):
            raise DistaffError(
                f"{where}: the question has {len(longest)} paragraphs of its own, too many for {length} "
                f"documents. Ask for {len(longest)} or more"
            )
        questions = []
        for index, (_, task_id, text, answers, facts, relevant) in enumerate(self._rows):
            document = Haystack(self._pool, relevant, length, f"{self._seed}/{index}", facts)
            questions.append(Question(task_id, text, answers, document, length))
        return questions
