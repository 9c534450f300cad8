"""The words with which many punchlines begin, such as "Because he was"."""

from collections import Counter
from collections.abc import Iterable

MAX_WORDS, MIN_PUNCHLINES = 3, 3


class Openings:
    """Counts the first words of some punchlines."""

    def __init__(self, punchlines: Iterable[str]) -> None:
        self._counts = Counter(opening for punchline in set(punchlines) for opening in _openings(punchline))

    def common(self, punchline: str) -> str:
        """Return the longest opening that a punchline shares with several others, or its first word."""
        openings = _openings(punchline) or [""]
        return next((text for text in openings if self._counts[text] >= MIN_PUNCHLINES), openings[-1])


def _openings(punchline: str) -> list[str]:
    """Return the openings from the longest to the shortest. None is the whole punchline."""
    words = punchline.split()
    return [" ".join(words[:count]) for count in range(min(MAX_WORDS, len(words) - 1), 0, -1)]
