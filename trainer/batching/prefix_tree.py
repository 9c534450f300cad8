"""The prefix tree: a prefix that several samples share is laid out once, and so computed once."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.batching.samples import TrainingSample, shared_inputs

NO_PARENT = -1


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes of a tree, of which only the last may have any child but the next node."""

    nodes: range
    parent: int
    """The parent of the first node, or `NO_PARENT`."""
    last_child: int
    """The last of the last node's children, or -1 if it has none."""


@dataclass(frozen=True)
class Tree:
    """A trie of the samples' input tokens, with one node for each token, in depth-first order.

    Node i attends to node j exactly when `j <= i < subtree_end[j]`. A node's depth is its position id.
    """

    tokens: NDArray[np.int64]
    depths: NDArray[np.int64]
    subtree_end: NDArray[np.int64]
    paths: list[NDArray[np.int64]]
    """For each sample, the node of each of its input tokens."""
    added: list[int]
    """For each sample, how many nodes it added. They are the end of its path, and are contiguous."""

    def padded(self, size: int) -> "Tree":
        """Return the tree with a branch of padding, which shares nothing and brings it to `size` nodes."""
        padding = np.arange(len(self.tokens), size)
        return Tree(
            np.pad(self.tokens, (0, len(padding))),
            np.pad(self.depths, (0, len(padding))),
            np.pad(self.subtree_end, (0, len(padding)), constant_values=size),
            [*self.paths, padding],
            [*self.added, len(padding)],
        )

    def branches(self, nodes: range) -> list[tuple[int, NDArray[np.int64]]]:
        """Split `nodes` into runs that one sample added. Return each run's length and the path to its end."""
        runs = []
        for path, added, end in zip(self.paths, self.added, itertools.accumulate(self.added), strict=True):
            last = min(end, nodes.stop)
            if (count := last - max(end - added, nodes.start)) > 0:
                runs.append((count, path[: len(path) - (end - last)]))
        return runs

    def parents(self) -> NDArray[np.int64]:
        """Return the parent of each node, or `NO_PARENT`."""
        parents = np.arange(len(self.tokens)) - 1
        for path, added in zip(self.paths, self.added, strict=True):
            if added:
                parents[path[-added]] = path[-added - 1] if added < len(path) else NO_PARENT
        return parents

    def segments(self, nodes: range) -> list[Segment]:
        """Split `nodes` into runs without a fork, in order. A segment's parent always ends a segment."""
        parents, indices = self.parents(), np.arange(len(self.tokens))
        jumps, children = indices[parents != indices - 1], indices[parents != NO_PARENT]
        last_child = np.full_like(parents, -1)
        np.maximum.at(last_child, parents[children], children)
        cuts = np.unique([*jumps, *(parents[jumps] + 1)]).tolist()
        bounds = [nodes.start, *(cut for cut in cuts if nodes.start < cut < nodes.stop), nodes.stop]
        return [
            Segment(range(start, stop), int(parents[start]), int(last_child[stop - 1]))
            for start, stop in itertools.pairwise(bounds)
        ]


def build_tree(samples: list[TrainingSample]) -> Tree:
    """Build the tree. A sample shares a prefix only with the previous one, so sorted samples share most."""
    shared = shared_with_previous(samples)
    added = [len(sample.input_ids) - count for sample, count in zip(samples, shared, strict=True)]
    tokens, depths, subtree_end = np.zeros((3, sum(added)), dtype=np.int64)
    paths, path, start = [], np.zeros(0, dtype=np.int64), 0
    for sample, count, end in zip(samples, shared, itertools.accumulate(added), strict=True):
        path = np.concatenate([path[:count], np.arange(start, end)])
        tokens[start:end], depths[start:end] = sample.input_ids[count:], np.arange(count, len(path))
        subtree_end[path], start = end, end
        paths.append(path)
    return Tree(tokens, depths, subtree_end, paths, added)


def shared_with_previous(samples: list[TrainingSample]) -> list[int]:
    """Return the length of the prefix that each sample shares with the previous one."""
    return [0, *itertools.starmap(shared_inputs, itertools.pairwise(samples))]
