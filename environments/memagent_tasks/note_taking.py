"""The memory turns of a demonstration on HotpotQA."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from environments.memagent_tasks.haystacks import Haystack

WRONG_NOTES = 0.25
"""The share of distractors that are noted by mistake. Without such notes, a model learns to stop at two."""


class Turn(NamedTuple):
    paragraph: str
    right: str
    """The reply to train on. An empty reply keeps the memory."""
    played: str
    """The reply that later turns see as their memory, which is sometimes a mistake."""


def note_taking(document: Haystack) -> Iterator[Turn]:
    """Add each supporting fact to the notes, and nothing else.

    Mistakes are played but never trained on, so that the model learns to go on after its own.
    """
    rng, notes = random.Random(f"{document.seed}/mistakes"), []
    for index in document.indices():
        paragraph = document.pool[index].read()
        if index in document.facts:
            notes.append(document.facts[index])
            yield Turn(paragraph, "\n".join(notes), "\n".join(notes))
        elif rng.random() < WRONG_NOTES:
            title, _, text = paragraph.partition("\n")
            sentence, stop, _ = text.partition(". ")
            notes.append(f"{title}: {sentence}{stop}".strip())
            yield Turn(paragraph, "", "\n".join(notes))
        else:
            yield Turn(paragraph, "", "")
