"""Several real processes, over gloo, against one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError
from envlib.storage.run_dir import checkpoint_path
from tests.support import save_tiny, tiny_model
from tests.trainer.distributed.rank_process import run_ranks, train
from trainer.checkpoint import save_load as checkpoints
from trainer.distributed.world import World
from trainer.model.parallelize import _plan

ONE = World(torch.device("cpu"))
CHUNKED = {"micro_batch_tokens": 24, "gradient_checkpointing": True, "kl_coef": 0.1}
# By name: the number of ranks, the kind of model, and the trainer's settings.
CASES = {
    "fsdp": (2, "llama", {}),
    "fsdp_chunks": (2, "qwen3", CHUNKED | {"updates_per_step": 2, "algorithm": "gspo"}),
    "fsdp_rows": (2, "jamba", {"micro_batch_tokens": 100}),
    "fsdp_linear_attention": (2, "qwen3_5_text", CHUNKED | {"micro_batch_tokens": 50}),
    "fsdp_mamba": (2, "granitemoehybrid", {"lora_rank": 3}),
    # The first layer is frozen, so the state that its chunks carry must not give it a backward pass.
    "fsdp_convolution": (2, "lfm2", {"micro_batch_tokens": 30, "lora_rank": 3, "lora_targets": ["q_proj"]}),
    "fsdp_sinks": (2, "gpt_oss", {"gradient_checkpointing": True}),
    "tensor_soft_caps": (2, "gemma2", {"tensor_parallel": 2}),
    "fsdp_lora": (2, "llama", {"lora_rank": 3, "kl_coef": 0.1}),
    "fsdp_teacher": (2, "llama", {"micro_batch_tokens": 24, "teacher": "local"}),
    "tensor_teacher": (2, "llama", {"tensor_parallel": 2, "lora_rank": 3, "teacher": "local"}),
    "fsdp_served_teacher": (2, "llama", {"teacher": "served", "updates_per_step": 2}),
    "fsdp_experts": (2, "qwen3_moe", {"routing_replay": True}),
    "tensor": (2, "llama", {"tensor_parallel": 2}),
    "tensor_biases": (2, "qwen2", {"tensor_parallel": 2}),
    "tensor_chunks": (2, "gemma3_text", CHUNKED | {"tensor_parallel": 2}),
    "tensor_row_biases": (2, "biased", {"tensor_parallel": 2}),
    "tensor_lora": (2, "biased", {"tensor_parallel": 2, "lora_rank": 3}),
    "resumed_lora": (
        2,
        "qwen3",
        {"tensor_parallel": 2, "lora_rank": 3, "lora_targets": ["q_proj", "o_proj"]},
    ),
    "resumed": (2, "qwen3", {"tensor_parallel": 2}),
    "both": (4, "qwen3", CHUNKED | {"tensor_parallel": 2}),
    "both_lora": (4, "llama", CHUNKED | {"tensor_parallel": 2, "lora_rank": 3}),
    "resumed_experts": (4, "three_experts", {"kl_coef": 0.1}),
    "resumed_both": (4, "llama", {"tensor_parallel": 2}),
}
BF16 = {
    "bf16": (2, "llama", {"dtype": "bfloat16"}),
    "bf16_lora": (2, "llama", {"dtype": "bfloat16", "lora_rank": 3}),
    "bf16_tensor_lora": (2, "llama", {"dtype": "bfloat16", "lora_rank": 3, "tensor_parallel": 2}),
}


def save_model(folder, kind):
    if kind == "biased":
        model = tiny_model("llama", attention_bias=True, mlp_bias=True)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(folder)
    elif kind == "three_experts":  # the fourth rank has none
        tiny_model("mixtral", num_local_experts=3).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    else:
        save_tiny(folder, kind)


def config_of(folder, name, ranks):
    _, kind, settings = (CASES | BF16)[name]
    settings = {"dtype": "float32", "learning_rate": 1e-3, "weight_decay": 0.1, "compile": False} | settings
    settings |= {"ranks": ranks} if ranks > 1 else {"tensor_parallel": 1}
    teachers = {"local": {"model": str(folder / "qwen3")}, "served": {"base_url": "http://never-contacted"}}
    teacher = teachers.get(settings.pop("teacher", None), {})
    return RunConfig(model=str(folder / kind), trainer=settings, teacher=teacher)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trained(request, tmp_path_factory):
    """A folder with the results of the cases that have the given number of ranks."""
    folders = {}

    def trained(size):
        if request.param == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        if size not in folders:
            folders[size] = run_cases(tmp_path_factory.mktemp("ranks"), size, request.param)
        return folders[size]

    return trained


def run_cases(folder, size, device):
    cases = {name: case for name, case in (CASES | BF16).items() if case[0] == size}
    for name, (_, kind, _) in cases.items():
        save_model(folder / kind, kind)
        if name.startswith("resumed"):
            train(config_of(folder, name, 1), ONE, folder / name, 1)
    configs = {name: config_of(folder, name, size).model_dump(mode="json") for name in cases}
    (folder / "cases.json").write_text(json.dumps(configs))
    run_ranks("tests.trainer.distributed.rank_process", folder, size, device)
    return folder


def tensors(checkpoint, pattern):
    return {name: value for path in checkpoint.glob(pattern) for name, value in load_file(path).items()}


def distance(actual, expected):
    assert actual.keys() == expected.keys()
    norm = torch.nn.utils.get_total_norm
    return norm([actual[name] - expected[name] for name in expected]) / norm(list(expected.values()))


def assert_same_training(run_dir, expected_dir):
    """AdamW hides the gradient's scale from the weights, so its optimizer state is compared too."""
    start, actual, expected = (
        checkpoint_path(*at) for at in [(expected_dir, 1), (run_dir, 3), (expected_dir, 3)]
    )
    before, got, want = (tensors(item, "*.safetensors") for item in (start, actual, expected))
    # Where a gradient is zero but for rounding, its sign depends on the CPU, and AdamW makes a whole step of
    # it. So the worst element of each large tensor is left to the comparison of the optimizer state.
    for name in want:
        if want[name].numel() > 1000:
            worst = (got[name] - want[name]).abs().argmax()
            got[name] = got[name].put(worst, want[name].take(worst))
    assert distance(*({name: item[name] - before[name] for name in item} for item in (got, want))) < 2e-3
    got, want = (tensors(item, "optimizer/*") for item in (actual, expected))
    for part in ("exp_avg", "exp_avg_sq", "step"):
        assert distance(*({k: v for k, v in item.items() if k.endswith(part)} for item in (got, want))) < 1e-4


def test_ranks_give_the_update_of_one_process_and_checkpoints_load_at_another_count(
    trained, tmp_path, subtests
):
    """It is one test, so that one start of the processes serves it."""
    for name, (size, _, _) in CASES.items():
        with subtests.test(name):
            folder, single = trained(size), tmp_path / name
            expected = train(config_of(folder, name, 1), ONE, single, 3)
            actual = json.loads((folder / f"{name}.json").read_text())
            assert actual == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected[-len(actual) :]]
            assert_same_training(folder / name, single)

            second = checkpoint_path(folder / name, 2)
            assert json.loads((second / checkpoints.STATE).read_text())["format"] == 3
            assert len([path for path in second.glob("optimizer/*") if load_file(path)]) == size
            shutil.copytree(second, checkpoint_path(tmp_path / f"{name}-resumed", 2))
            train(config_of(folder, name, 1), ONE, tmp_path / f"{name}-resumed", 3)
            assert_same_training(tmp_path / f"{name}-resumed", single)
    for name in BF16:
        with subtests.test(name):
            train(config_of(trained(2), name, 1), ONE, tmp_path / name, 1)
            actual, expected = (
                tensors(checkpoint_path(at / name, 1), "optimizer/*") for at in (trained(2), tmp_path)
            )
            assert {value.dtype for value in actual.values()} == {torch.float32}
            assert (
                distance(
                    *({k: v for k, v in item.items() if k.endswith("avg")} for item in (actual, expected))
                )
                < 0.1
            )


@pytest.mark.parametrize(
    ("kind", "parts", "words"), [("qwen3_moe", 2, "cannot be split"), ("llama", 4, "num_key_value_heads, 2")]
)
def test_a_model_that_does_not_split_is_refused(kind, parts, words):
    with pytest.raises(DistaffError, match=words):
        _plan(tiny_model(kind), parts)


def test_a_plan_that_lists_the_tied_embedding_splits_only_the_layers():
    """As the plans of transformers 5.17 do."""
    model = tiny_model("llama")
    expected = _plan(model, 2)
    model.config.base_model_tp_plan = model.config.base_model_tp_plan | {"embed_tokens": "embedding_rowwise"}
    assert _plan(model, 2) == expected
    assert (expected["self_attn.q_proj"], expected["mlp.down_proj"]) == ("colwise", "rowwise")
