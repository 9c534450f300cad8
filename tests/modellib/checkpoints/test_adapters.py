"""An adapter's folder as a model, against the same adapter as peft runs it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from envlib import DistaffError
from envlib.runtime.model_fingerprints import folder_fingerprints
from envlib.runtime.pretrained import load_tokenizer
from modellib.loading import load_model
from tests.checkpoints import (
    FP8,
    logits_of,
    quantized_copy,
    save_adapter,
    save_bitsandbytes,
    save_family,
    stock_model,
    tensors_in,
)
from tests.support import save_tiny, tiny_tokenizer

CPU = torch.device("cpu")


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_loads_as(adapter, expected, load_in_4bit=False):
    model = load_model(str(adapter), CPU, torch.float32, load_in_4bit)
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-4)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
        ("qwen3_5", {"target_modules": r".*language_model.*\.(in_proj_qkv|o_proj)"}),
        ("qwen3_5", {"target_modules": ["q_proj", "qkv"]}),
        ("gemma3", {}),
        ("llama4", {"target_modules": ["q_proj"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # peft, on tied embeddings
def test_an_adapter_is_merged_into_a_trainable_model(tmp_path, caplog, kind, settings):
    base = save_family(tmp_path / "base", kind)
    expected = save_adapter(base, tmp_path / "adapter", **settings)
    assert (expected - logits_of(stock_model(base))).abs().max() > 0.02
    model = assert_loads_as(tmp_path / "adapter", expected)
    assert all(
        p.requires_grad for name, p in model.named_parameters() if "layers" in name and "vision" not in name
    )
    adapts_a_missing_tower = kind == "llama4" or "qkv" in list(settings.get("target_modules", []))
    assert ("only the text model gets the adapter" in caplog.text) == adapts_a_missing_tower


def test_the_base_may_be_quantized_and_4_bit_loading_does_not_round_the_adapter(tmp_path):
    plain, adapter = save_tiny(tmp_path / "plain"), tmp_path / "adapter"
    fp8 = quantized_copy(plain, tmp_path / "fp8", *FP8)
    expected = save_adapter(plain, adapter)
    edit_config(adapter, base_model_name_or_path=fp8)
    assert_loads_as(adapter, expected)
    save_bitsandbytes(plain, tmp_path / "nf4", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = save_adapter(plain, adapter)
    edit_config(adapter, base_model_name_or_path=fp8)
    assert_loads_as(adapter, expected, load_in_4bit=True)


def test_the_tokenizer_is_the_adapters_own_or_else_the_bases(tmp_path):
    save_adapter(save_tiny(tmp_path / "base"), adapter := tmp_path / "adapter")
    tokenizer = tiny_tokenizer()
    assert load_tokenizer(str(adapter)).chat_template == tokenizer.chat_template
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(adapter)
    assert load_tokenizer(str(adapter)).chat_template == "its own"


def test_the_fingerprints_follow_the_adapter_and_its_base_but_not_their_place(tmp_path):
    base, adapter = save_tiny(tmp_path / "project/base"), tmp_path / "project/out/adapter"
    save_adapter(base, adapter)
    seen = [folder_fingerprints(adapter)]
    assert seen[0].keys() == folder_fingerprints(tmp_path / "project/base").keys()
    edit_config(adapter, base_model_name_or_path="base")  # as typed in the project's folder
    assert folder_fingerprints(adapter) == seen[0]
    for change in (
        lambda: edit_config(adapter, lora_alpha=1),
        lambda: save_file(
            {k: 2 * v for k, v in tensors_in(adapter).items()}, adapter / "adapter_model.safetensors"
        ),
        lambda: save_tiny(base, seed=1),
    ):
        change()
        assert folder_fingerprints(adapter) not in seen
        seen.append(folder_fingerprints(adapter))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda adapter, base: shutil.rmtree(base), "no model folder .* Correct base_model_name_or_path"),
        (lambda adapter, base: edit_config(adapter, base_model_name_or_path=None), "none is named"),
        (lambda adapter, base: edit_config(adapter, base_model_name_or_path=str(adapter)), "its own base"),
        (lambda adapter, base: edit_config(adapter, peft_type="IA3"), "not LORA, but IA3"),
        (lambda adapter, base: (adapter / "adapter_model.safetensors").unlink(), "Save it as safetensors"),
        (lambda adapter, base: save_tiny(base, num_hidden_layers=1), "layers.1.* has no match"),
        (lambda adapter, base: save_tiny(base, num_hidden_layers=3), "layers.2.* has no match"),
        (lambda adapter, base: save_tiny(base, hidden_size=32), "does not fit its base model"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(tmp_path, damage, message):
    save_adapter(base := save_tiny(tmp_path / "base"), tmp_path / "adapter")
    damage(tmp_path / "adapter", base)
    with pytest.raises(DistaffError, match=message):
        load_model(str(tmp_path / "adapter"), CPU, torch.float32)
