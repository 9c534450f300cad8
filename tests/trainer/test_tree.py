import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.attention import BranchLayout, FlexLayout
from trainer.tree import PASS_COST, build_tree, tree_passes

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=7)


def rows_of(lists):
    return [SimpleNamespace(inputs=ids, keys=ids) for ids in lists]


@given(sequences)
def test_the_tree_has_each_prefix_once_and_a_node_sees_just_its_ancestors(lists):
    tree = build_tree(rows_of(sorted(lists)))
    assert len(tree.tokens) == len({tuple(ids[:n]) for ids in lists for n in range(1, len(ids) + 1)})
    for ids, path in zip(sorted(lists), tree.paths, strict=True):
        assert tree.tokens[path].tolist() == ids
        assert tree.depths[path].tolist() == list(range(len(ids)))
        for depth, node in enumerate(path):
            seen = [j for j in range(len(tree.tokens)) if j <= node < tree.subtree_end[j]]
            assert seen == path[: depth + 1].tolist()


@given(sequences, st.integers(1, 20))
def test_passes_keep_to_the_budget_and_no_other_cuts_are_cheaper(lists, budget):
    def size(rows):
        return len(build_tree(rows).tokens)

    def cost(passes):
        allowed = all(size(rows) <= budget or len(rows) == 1 for rows in passes)
        return sum(size(rows) + PASS_COST for rows in passes) if allowed else float("inf")

    rows, inner = rows_of(sorted(lists)), range(1, len(lists))
    choices = (cuts for count in range(len(rows)) for cuts in itertools.combinations(inner, count))
    best = min(cost([rows[a:b] for a, b in itertools.pairwise([0, *cuts, len(rows)])]) for cuts in choices)
    passes = tree_passes(rows_of(lists), budget)
    assert sorted(row.inputs for part in passes for row in part) == sorted(lists)
    assert cost(passes) == best


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 3])
def test_the_gpu_layout_attends_like_the_cpu_one(window):
    """Forward only and uncompiled, which is as much of FlexAttention as a CPU can run."""
    tree = build_tree(rows_of([[1] * 70 + [branch] * 30 for branch in (2, 3, 4)] + [[5, 6]]))
    flex, count = FlexLayout(tree, torch.device("cpu")), len(tree.tokens)
    parts = [torch.randn(1, heads, len(flex.tokens), 16) for heads in (4, 2, 2)]
    expected = BranchLayout(tree, torch.device("cpu")).attend(
        0, *(x[:, :, :count] for x in parts), 0.3, window
    )
    found = flex.attend(0, *parts, 0.3, window)
    assert len(flex.tokens) == 256
    assert found.isfinite().all()
    torch.testing.assert_close(found[:, :, :count], expected)
