import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modellib.architectures.softmax import Softmax
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from trainer.batching.micro_batches import (
    DUMMY_SAMPLE,
    max_tree_nodes,
    padded_micro_steps,
    tree_cost,
    tree_micro_steps,
)
from trainer.batching.prefix_tree import build_tree
from trainer.model.tree_attention import BranchAttention, FlexTreeAttention

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=7)


def samples_of(lists):
    return [SimpleNamespace(input_ids=ids, prefix_keys=ids, routed_experts=None) for ids in lists]


@given(sequences)
def test_the_tree_has_each_prefix_once_and_a_node_sees_just_its_ancestors(lists):
    tree = build_tree(samples_of(sorted(lists)))
    assert len(tree.tokens) == len({tuple(ids[:n]) for ids in lists for n in range(1, len(ids) + 1)})
    for ids, path in zip(sorted(lists), tree.paths, strict=True):
        assert tree.tokens[path].tolist() == ids
        assert tree.depths[path].tolist() == list(range(len(ids)))
        for depth, node in enumerate(path):
            seen = [j for j in range(len(tree.tokens)) if j <= node < tree.subtree_end[j]]
            assert seen == path[: depth + 1].tolist()


@given(sequences, st.integers(1, 20))
def test_no_other_split_is_cheaper(lists, max_tokens):
    def cost(parts):
        sizes = [len(build_tree(samples).tokens) for samples in parts]
        allowed = max(sizes) <= max_tree_nodes(max(map(len, lists)), max_tokens)
        return sum(tree_cost(size, max_tokens) for size in sizes) if allowed else float("inf")

    samples, inner = samples_of(sorted(lists)), range(1, len(lists))
    choices = (bounds for count in range(len(samples)) for bounds in itertools.combinations(inner, count))
    best = min(
        cost([samples[a:b] for a, b in itertools.pairwise([0, *bounds, len(samples)])]) for bounds in choices
    )
    assert cost(
        [only.samples for (only,) in tree_micro_steps(samples_of(lists), max_tokens)]
    ) == pytest.approx(best)


@given(sequences, st.integers(1, 6), st.integers(1, 3), st.integers(1, 4))
def test_each_sample_is_in_one_micro_batch_and_ranks_stay_in_lockstep(lists, units, unit, dp_size):
    for plan in (padded_micro_steps, tree_micro_steps):
        planned = plan(samples_of(lists), units * unit, dp_size)
        samples = [
            sample
            for micro_step in planned
            for micro_batch in micro_step
            for sample in micro_batch.samples
            if sample is not DUMMY_SAMPLE
        ]
        assert sorted(sample.input_ids for sample in samples) == sorted(lists)
        assert all(
            len(micro_step) == dp_size and len({micro_batch.chunks for micro_batch in micro_step}) == 1
            for micro_step in planned
        )
    for micro_batch in itertools.chain(*planned):
        nodes = len(build_tree(micro_batch.samples).tokens)
        spans = micro_batch.spans(nodes, unit)
        assert len(spans) == micro_batch.chunks
        assert list(itertools.chain(*spans))[:nodes] == list(range(nodes))
        assert all(0 < len(span) <= units * unit and len(span) % unit == 0 for span in spans)


def test_ranks_are_balanced_by_tokens_and_not_by_samples():
    lists = [[0] * 900] + [[number] * 100 for number in range(1, 10)]
    ((first, second),) = tree_micro_steps(samples_of(lists), 10_000, dp_size=2)
    assert [len(first.samples), len(second.samples)] == [1, 9]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [FULL_ATTENTION, AttentionWindow(3), AttentionWindow(20, sinks=4)])
@pytest.mark.parametrize("span", [range(256), range(128), range(128, 256)])
@pytest.mark.parametrize("softmax", [None, Softmax(cap=1.5), Softmax(sinks=torch.linspace(-1, 4, 4))])
def test_the_gpu_attention_backend_matches_the_cpu_one(window, span, softmax):
    """Forward only and uncompiled, which is as much of FlexAttention as a CPU can run."""
    tree = build_tree(samples_of([[1] * 70 + [branch] * 30 for branch in (2, 3, 4)] + [[5, 6]]))
    real = min(len(span), len(tree.tokens) - span.start)
    parts = [torch.randn(1, *shape, 16) for shape in [(4, len(span)), (2, span.stop), (2, span.stop)]]
    actual, expected = (
        backend(tree.padded(256), span, torch.device("cpu")).attend(0, *parts, 0.3, window, softmax)
        for backend in (FlexTreeAttention, BranchAttention)
    )
    assert actual.isfinite().all()
    torch.testing.assert_close(actual[:, :, :real], expected[:, :, :real])
