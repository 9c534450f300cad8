"""Recurrent layers on the prefix tree, against each sample alone."""

import itertools
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envlib.config import TrainerConfig
from modellib.architectures.recurrent_layers import FUSED_MAMBA
from tests.support import HYBRID, awkward_groups, tiny_model, tuned_model
from tests.trainer.model.test_chunked_backward import group_of_length, peak_bytes
from tests.trainer.test_learner import error, gradient, obvious_gradient
from tests.trainer.test_prefix_tree import samples_of, sequences
from trainer.batching.prefix_tree import build_tree
from trainer.learner import Learner
from trainer.model.tree_recurrence import TreeRecurrence


class RunningSum:
    """The simplest recurrence. It counts its scans."""

    def __init__(self, values):
        self.inputs, self.scans = [values[None]], 0

    def scan(self, inputs, state):
        self.scans += 1
        sums = inputs[0].cumsum(1) + (0 if state is None else state[:, None])
        return sums, sums[:, -1].clone()


@settings(max_examples=200, deadline=None)
@given(sequences, st.integers(0, 3), st.sets(st.integers(1, 40), max_size=5))
def test_each_node_gets_the_state_of_its_own_path_and_passes_the_gradient_back(lists, padding, cuts):
    tree = build_tree(samples_of(sorted(lists)))
    tree = tree.padded(size := len(tree.tokens) + padding)
    spans = list(
        itertools.starmap(range, itertools.pairwise([0, *sorted(c for c in cuts if c < size), size]))
    )
    values, direction = torch.rand(size, requires_grad=True), torch.rand(size)
    nodes, carried = torch.arange(size), {}
    ancestors = ((nodes <= nodes[:, None]) & (nodes[:, None] < torch.tensor(tree.subtree_end))).float()

    def run(span):
        backend = TreeRecurrence(tree, span, torch.device("cpu"), carried)
        return backend.run((0, 0), RunningSum(values[span.start : span.stop]))[0]

    with torch.no_grad():
        torch.testing.assert_close(torch.cat([run(span) for span in spans]), ancestors @ values)
    for span in reversed(spans):
        run(span).backward(direction[span.start : span.stop])
    torch.testing.assert_close(values.grad, direction @ ancestors)


def test_completions_of_similar_length_share_one_scan():
    lengths = [100, 110, 90, 105, 400, 380]
    tree = build_tree(samples_of([[1] * 50 + [2 + n] * length for n, length in enumerate(lengths)]))
    recurrence = RunningSum(torch.ones(len(tree.tokens)))
    TreeRecurrence(tree, range(len(tree.tokens)), torch.device("cpu"), {}).run((0, 0), recurrence)
    assert recurrence.scans == 3


@pytest.mark.parametrize("kind", HYBRID)
def test_a_long_sample_needs_less_memory_in_chunks(kind):
    groups = [group_of_length(1024, [1, 64])]
    whole, chunked = (peak_bytes(groups, tuned_model(kind), micro_batch_tokens=n) for n in (2048, 128))
    assert chunked < whole / 3


@pytest.mark.parametrize("kind", HYBRID)
def test_the_kl_reference_keeps_its_samples_apart_too(kind):
    actual, _ = gradient(tuned_model(kind), awkward_groups(), tuned_model(kind, seed=1), kl_coef=0.3)
    expected = obvious_gradient(tiny_model(kind), awkward_groups(), tiny_model(kind, seed=1), 0.3)
    assert error(actual, expected) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "gemma2"])
def test_in_bf16_the_chunked_tree_is_as_accurate_as_padded_rows(kind):
    exact = obvious_gradient(tiny_model(kind), awkward_groups())
    tree, padded = (
        error(gradient(tiny_model(kind), awkward_groups(), dtype="bfloat16", **changes)[0], exact)
        for changes in ({"micro_batch_tokens": 30}, {"prefix_tree": False})
    )
    assert tree < 2 * padded


def test_a_mamba_layer_in_training_mode_does_not_take_the_fused_kernel(monkeypatch):
    """That kernel would scan the whole row, without calling the functions that the backend replaces."""
    model, kernel_calls = tuned_model("granitemoehybrid"), []
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, FUSED_MAMBA, lambda *args, **options: kernel_calls.append(args))
    learner = Learner(model, TrainerConfig())
    model.train()
    learner.backward(learner.samples(awkward_groups()), 0)
    assert kernel_calls == []
    model.model.layers[0](torch.zeros(1, 2, 64))
    assert len(kernel_calls) == 1
