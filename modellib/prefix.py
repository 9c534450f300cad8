"""The measure by which both the sampler's cache and the trainer's tree share work."""

import numpy as np


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences have in common from their start."""
    length = min(len(first), len(second))
    differ = np.flatnonzero(np.array(first[:length]) != np.array(second[:length]))
    return int(differ[0]) if len(differ) else length
