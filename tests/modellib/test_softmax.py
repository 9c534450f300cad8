"""Attention with a soft cap or learned sinks, against its definition."""

import pytest
import torch

from modellib.architectures.softmax import Softmax
from modellib.attention import attend_last
from modellib.attention_window import FULL_ATTENTION, AttentionWindow


def by_definition(query, key, value, sinks, cap, window):
    key, value = (part.repeat_interleave(2, dim=1) for part in (key, value))
    logits = query @ key.mT / 8**0.5
    logits = cap * (logits / cap).tanh() if cap else logits
    keys = torch.arange(key.shape[2])
    queries = keys[-query.shape[2] :, None]
    weights = logits.exp() * ((keys <= queries) & ((queries - keys < window.window) | (keys < window.sinks)))
    extra = 0 if sinks is None else sinks.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + extra) @ value


@pytest.mark.parametrize("window", [FULL_ATTENTION, AttentionWindow(7), AttentionWindow(20, sinks=3)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (7, 7), (1, 30), (270, 270), (260, 300)])
@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True), (1.5, True)])
def test_the_output_and_all_gradients_follow_the_definition(window, queries, keys, cap, has_sinks):
    torch.manual_seed(0)
    shapes = [(1, 4, queries, 8), (1, 2, keys, 8), (1, 2, keys, 8), *[(4,)] * has_sinks]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    sinks, direction = inputs[3] if has_sinks else None, torch.randn(shapes[0], dtype=torch.float64)
    actual, expected = (
        [output, *torch.autograd.grad(output, inputs, direction)]
        for output in (
            attend_last(*inputs[:3], None, window, Softmax(cap, sinks)),
            by_definition(*inputs[:3], sinks, cap, window),
        )
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
