"""Training sequences that an author builds by hand, in the hooks that are alternatives to `rollout`."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from envlib.types.group import ScoredDataGroup

Item = Any
"""Any value that `get_next_item` returns and `collect_trajectory` or `collect_trajectories` receives."""


class ScoredDataItem(TypedDict):
    """One scored training sequence, as `collect_trajectory` returns it.

    Attributes:
        tokens: The token ids of the prompt and the completion, unpadded.
        masks: For each token, its id where it is trained, and -100 elsewhere.
        scores: The reward.
        messages: The chat, for people to read.
    """

    tokens: list[int]
    masks: list[int]
    scores: float
    messages: NotRequired[Any]


def group_of_items(items: Sequence[ScoredDataItem], errors: list[str]) -> ScoredDataGroup:
    return ScoredDataGroup(
        tokens=[item["tokens"] for item in items],
        masks=[item["masks"] for item in items],
        scores=[item["scores"] for item in items],
        messages=[item.get("messages") for item in items],
        errors=errors,
    )
