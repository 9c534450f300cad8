import pytest
import transformers

from distaff.doctor.command import doctor
from distaff.doctor.trainer_memory import ModelShape, step_bytes
from envlib.config import TrainerConfig
from envlib.config.loading import load_config
from envlib.runtime.errors import DistaffError
from tests.support import DISTAFF, HYBRID, finished, save_tiny, tuned_model
from tests.trainer.model.test_chunked_backward import group_of_length, peak_bytes

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": True}
QWEN2 = {"model_type": "qwen2", "vocab_size": 152064}
# The published shapes, and the published counts of parameters that confirm them.
MODELS = {
    "Qwen/Qwen3-4B": (QWEN3, (2560, 9728, 36, 32, 8), 4.02e9),
    "Qwen/Qwen3-1.7B": (QWEN3, (2048, 6144, 28, 16, 8), 1.72e9),
    "Qwen/Qwen2.5-7B-Instruct": (QWEN2, (3584, 18944, 28, 28, 4), 7.62e9),
}


def recipe_of(name, folder, *overrides):
    kind, sizes, count = MODELS[load_config(name).model]
    transformers.AutoConfig.for_model(**kind, **dict(zip(KEYS, sizes, strict=True))).save_pretrained(folder)
    assert ModelShape.of(str(folder)).parameters == pytest.approx(count, rel=2e-3)
    reward = [f"env.reward_model={folder}"] if name.startswith("punchline") else []
    return load_config(name, [f"model={folder}", *reward, *overrides])


@pytest.mark.parametrize(
    ("name", "gib"),
    [("memagent-4b", 79), ("longproc-7b-grpo", 44), ("longproc-7b-rloo", 44), ("punchline-1.7b", 44)],
)
def test_each_gpu_recipe_fits_its_gpu_with_the_inference_server(name, gib, tmp_path, capsys):
    doctor(recipe_of(name, tmp_path), gib, None)
    report = capsys.readouterr().out
    assert "inference server 0" in report
    assert ("reward model" in report) == name.startswith("punchline")
    assert "The run should fit" in report


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("trainer.lora_rank=0", "set trainer.lora_rank"),
        ("trainer.gradient_checkpointing=false", "set trainer.gradient_checkpointing"),
        ("inference.colocate=false", "set inference.colocate"),
        ("inference.memory_share=0.35", "Raise inference.memory_share"),
        ("inference.memory_share=0.8", "Lower inference.memory_share"),
    ],
)
def test_a_recipe_that_does_not_fit_is_told_what_to_change(change, advice, tmp_path):
    with pytest.raises(DistaffError, match=advice):
        doctor(recipe_of("longproc-7b-grpo", tmp_path, change), 44, None)


def test_a_model_that_is_too_large_to_try_is_never_loaded(tmp_path, capsys):
    config = recipe_of("longproc-7b-grpo", tmp_path, "trainer.device=cpu", "inference.kv_cache_gib=1e6")
    with pytest.raises(DistaffError, match="may not fit"):
        doctor(config, None, None, groups=8)
    assert "No groups are sampled" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "checkpointed_layers": 3},
        {"dtype": "bfloat16"},
    ],
)
def test_the_estimate_of_a_step_is_near_what_it_allocates(kind, settings, tmp_path):
    shape = {"num_hidden_layers": 8, "intermediate_size": 256}
    settings = {"micro_batch_tokens": 512} | settings
    measured = peak_bytes([group_of_length(500, [1, 256])], tuned_model(kind, **shape), **settings)
    parts = step_bytes(
        ModelShape.of(save_tiny(tmp_path, kind, **shape)), TrainerConfig(**settings), False, 500
    )
    del parts["chunked keys and values"]  # this micro-batch has one chunk
    assert 0.9 < sum(parts.values()) / measured < 1.35


@pytest.mark.parametrize("kind", [*HYBRID, "gpt_oss", "gemma2"])
def test_the_estimate_covers_scans_sinks_and_caps(kind, tmp_path):
    shape = {"num_hidden_layers": 4, "intermediate_size": 256, "block_auto_adjust_ff_dim": False}
    if kind in HYBRID:
        shape["layer_types"] = HYBRID[kind]["layer_types"][:1] * 3 + ["full_attention"]
    model, settings = ModelShape.of(save_tiny(tmp_path, kind, **shape)), {"micro_batch_tokens": 512}
    assert model.kv_elements == (1 if kind in HYBRID else 4) * 2 * 2 * 16
    measured = peak_bytes([group_of_length(500, [1, 256])], tuned_model(kind, **shape), **settings)
    parts = step_bytes(model, TrainerConfig(**settings), False, 500)
    del parts["chunked keys and values"]
    assert 1 < sum(parts.values()) / measured < 1.5


def test_the_command_reports_on_this_machine(config):
    status, output = finished(DISTAFF, "doctor", config, "--groups", "0", cwd=config.parent.parent)
    assert (status, "this machine" in output, "trainer: activations" in output) == (0, True, True), output
    status, output = finished(DISTAFF, "doctor", config, "--gpu-gib", "0")
    assert (status, "--gpu-gib" in output) == (2, True)
