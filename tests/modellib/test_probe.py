"""The start-up probe lets known architectures pack their sequences, and makes any other fall back."""

import inspect
import sys

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from envlib.config import TrainerConfig
from modellib.architectures import recurrent_layers
from modellib.architectures.recurrences import RECURRENCES, GatedDeltaRule
from modellib.architectures.recurrent_layers import has_recurrent_layers, torch_implementation
from modellib.attention import enable_packed_attention
from tests.support import HYBRID, PACKABLE, awkward_groups, tiny_model
from tests.trainer.test_learner import error, gradient, obvious_gradient
from trainer.learner import Learner


def after_first_mlp(model, change):
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: change(output))
    return model


@pytest.mark.parametrize("kind", PACKABLE)
def test_a_known_architecture_passes_in_bf16_too(kind):
    model = tiny_model(kind).bfloat16()
    assert enable_packed_attention(model) is None
    assert has_recurrent_layers(model) == (kind in HYBRID)


def test_a_hybrids_class_without_recurrent_layers_is_an_ordinary_model():
    model = tiny_model("granitemoehybrid", layer_types=["full_attention"] * 3)
    assert (enable_packed_attention(model), has_recurrent_layers(model)) == (None, False)


def test_the_probe_catches_a_model_that_mixes_tokens_outside_attention():
    model = after_first_mlp(tiny_model(), lambda output: output.cumsum(1))
    assert "other results" in enable_packed_attention(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gate", [1e-5, 0])
def test_a_leak_is_caught_however_weak_it_is(kind, dtype, gate):
    """Training would open a gate that starts at zero."""
    model = after_first_mlp(tiny_model(kind).to(dtype), lambda output: output + gate * output.cumsum(1))
    assert "state leaks" in enable_packed_attention(model)
    assert not has_recurrent_layers(model)


def test_a_weak_leak_through_the_ids_of_earlier_tokens_is_caught():
    def add_bigrams(embedding, inputs, output):
        earlier = torch.nn.functional.pad(inputs[0], (1, -1))
        return output + 0.02 * embedding.weight[earlier]

    model = tiny_model().bfloat16()
    model.get_input_embeddings().register_forward_hook(add_bigrams)
    assert "state leaks" in enable_packed_attention(model)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_hybrid_with_a_recurrence_of_an_unknown_name_trains_on_padded_rows(name, monkeypatch, caplog):
    kind = "granitemoehybrid" if "mamba" in name else "qwen3_5_text"
    model = tiny_model(kind)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, name, getattr(getattr(module, name), "_stock", getattr(module, name)))
    monkeypatch.delitem(RECURRENCES, name)
    actual, _ = gradient(model, awkward_groups())
    assert "training on padded rows" in caplog.text
    assert error(actual, obvious_gradient(tiny_model(kind), awkward_groups())) < 1e-4


def test_a_recurrence_that_would_be_decoded_wrongly_is_caught(monkeypatch):
    step = GatedDeltaRule.step
    monkeypatch.setattr(GatedDeltaRule, "step", lambda self, inputs, state: step(self, inputs, 0 * state))
    assert "other results" in enable_packed_attention(tiny_model("qwen3_5_text"))


def test_layers_that_would_share_a_place_in_the_cache_are_refused():
    model = tiny_model()
    model.model.layers[1].self_attn.layer_idx = 0
    assert "more than once" in enable_packed_attention(model)


@pytest.mark.parametrize(
    ("option", "reason"), [("attention_mask", "a mask of its own"), ("position_bias", "takes position_bias")]
)
def test_an_input_of_attention_that_the_backends_would_ignore_is_refused(option, reason):
    def add_option(attention, args, options):
        packed = attention.config._attn_implementation in ALL_ATTENTION_FUNCTIONS.keys() - {"sdpa"}
        return args, options | ({option: torch.zeros(1)} if packed else {})

    model = tiny_model()
    model.model.layers[0].self_attn.register_forward_pre_hook(add_option, with_kwargs=True)
    assert reason in enable_packed_attention(model)


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_a_soft_cap_is_applied_even_if_the_model_was_loaded_with_sdpa(prefix_tree, caplog):
    model = tiny_model("gemma2")
    model.config._attn_implementation = "sdpa"
    actual, _ = gradient(model, awkward_groups(), prefix_tree=prefix_tree)
    assert "padded rows" not in caplog.text
    assert error(actual, obvious_gradient(tiny_model("gemma2"), awkward_groups())) < 1e-4


def test_a_packed_row_cannot_run_without_a_backend_for_its_states():
    model = tiny_model("lfm2")
    enable_packed_attention(model)
    with pytest.raises(TypeError, match="state would leak"):
        model(torch.tensor([[5, 6]]), use_cache=False, attention_backend=object())


@pytest.mark.parametrize("kind", HYBRID)
def test_scans_use_transformers_choice_of_kernel_only_where_kernels_apply(kind, monkeypatch):
    """transformers' functions call a kernel package if one is installed, and torch code otherwise."""
    learner, calls = Learner(tiny_model(kind), TrainerConfig()), set()
    module = sys.modules[type(learner.model).__module__]
    names = RECURRENCES.keys() & vars(module).keys()
    for name in names:
        dispatcher = getattr(module, name)
        plain = torch_implementation(dispatcher._stock)
        assert inspect.getsourcefile(plain) == module.__file__

        def kernel(*args, name=name, function=dispatcher._stock, **options):
            calls.add(name)
            return function(*args, **options)

        monkeypatch.setattr(dispatcher, "_stock", kernel)
    expected = learner.compute_logprobs(list(range(5, 30)), 1, 1.0)
    assert calls == set()
    monkeypatch.setattr(recurrent_layers, "_uses_kernels", lambda tensor: True)
    assert learner.compute_logprobs(list(range(5, 30)), 1, 1.0) == expected
    assert calls == names != set()
