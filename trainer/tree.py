"""The prefix tree: tokens that several rows share are laid out, and so computed, once."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modellib.prefix import shared_length
from trainer.rows import Row

PASS_COST = 64
"""The fixed cost of a pass, in tokens. It only has to make fewer passes win a near tie."""


@dataclass(frozen=True)
class Tree:
    """Nodes are in depth-first order. Node i attends to j exactly when j <= i < subtree_end[j]."""

    tokens: NDArray[np.int64]
    depths: NDArray[np.int64]
    subtree_end: NDArray[np.int64]
    paths: list[NDArray[np.int64]]
    """For each row, the node of each of its inputs."""
    added: list[int]
    """For each row, how many nodes it added: the last of its path, which lie next to each other."""


def build_tree(rows: list[Row]) -> Tree:
    """Each row shares what it has in common with the one before, so sorted rows share the most."""
    tokens: list[int] = []
    depths: list[int] = []
    paths, added, ends = [], [], []
    path = np.zeros(0, dtype=np.int64)
    for row, shared in zip(rows, _shared_with_previous(rows), strict=True):
        added.append(len(row.inputs) - shared)
        path = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + added[-1])])
        tokens += row.inputs[shared:]
        depths += range(shared, len(row.inputs))
        paths.append(path)
        ends.append(len(tokens))
    subtree_end = np.zeros(len(tokens), dtype=np.int64)
    for path, end in zip(paths, ends, strict=True):
        subtree_end[path] = end
    return Tree(np.array(tokens), np.array(depths), subtree_end, paths, added)


def tree_passes(rows: list[Row], budget: int) -> list[list[Row]]:
    """Split rows into trees of at most `budget` nodes, cutting where the least is computed twice."""
    rows = sorted(rows, key=lambda row: row.keys)
    shared = _shared_with_previous(rows)
    nodes = np.cumsum([0, *(len(row.inputs) - common for row, common in zip(rows, shared, strict=True))])
    repeated = np.array(shared)
    # cost[end] is the least extra work for rows[:end], and the last of its passes begins at begin[end].
    cost, begin = np.zeros(len(rows) + 1), [0] * (len(rows) + 1)
    first = 0
    for end in range(1, len(rows) + 1):
        while first < end - 1 and repeated[first] + nodes[end] - nodes[first] > budget:
            first += 1
        options = cost[first:end] + repeated[first:end] + PASS_COST
        cost[end], begin[end] = options.min(), first + int(options.argmin())
    cuts = [len(rows)]
    while cuts[-1]:
        cuts.append(begin[cuts[-1]])
    return [rows[start:end] for start, end in itertools.pairwise(reversed(cuts))]


def _shared_with_previous(rows: list[Row]) -> list[int]:
    return [0, *(shared_length(before.keys, row.keys) for before, row in itertools.pairwise(rows))]
