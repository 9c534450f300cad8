"""Four real ranks: the memory that each uses, and their recovery when one of them runs out."""

import json

import pytest
import torch
import transformers

from envlib.config import RunConfig
from envlib.storage.run_dir import checkpoint_path
from tests.support import awkward_groups, save_tiny, tiny_tokenizer
from tests.trainer.distributed.large_model_process import checksum
from tests.trainer.distributed.rank_process import run_ranks
from tests.trainer.distributed.test_ranks import ONE, tensors
from trainer.checkpoint import save_load as checkpoints
from trainer.workers import build_learner

RANKS, BUCKET_MIB = 4, 8
BUCKET = BUCKET_MIB * 2**20
# The first has an embedding of four buckets, and the second has stacks of experts of two.
LARGE = {
    "dense": (
        "llama",
        {"vocab_size": 32768, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12},
    ),
    "experts": (
        "qwen3_moe",
        {"hidden_size": 128, "moe_intermediate_size": 512, "num_experts": 32, "num_hidden_layers": 3},
    ),
}
SMALL = {"small_dense": ("llama", {}), "small_experts": ("qwen3_moe", {})}
"""These go first, so that the libraries' code is in memory before anything is measured."""
RECOVERING = {
    "recover_fsdp": {"updates_per_step": 2, "kl_coef": 0.1},
    "recover_both": {"tensor_parallel": 2, "gradient_checkpointing": True, "lora_rank": 2},
}


def config_of(model, ranks, **settings):
    settings |= {"ranks": ranks} if ranks > 1 else {"tensor_parallel": 1}
    return RunConfig(model=model, trainer={"bucket_mib": BUCKET_MIB} | settings)


def first_checkpoint(model, run_dir):
    learner = build_learner(config_of(model, 1, learning_rate=1e-3), ONE, None)
    for parameter in learner.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    learner.optimizer.step()
    checkpoints.save(run_dir, 1, "tiny", learner, tiny_tokenizer())


def run_cases(folder, cases):
    """For each case, the result of every rank."""
    configs = {name: config.model_dump(mode="json") for name, config in cases.items()}
    (folder / "cases.json").write_text(json.dumps(configs))
    run_ranks("tests.trainer.distributed.large_model_process", folder, RANKS, "cpu")
    return {
        name: [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(RANKS)]
        for name in cases
    }


def check_memory(folder, name, result):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_path(folder / name, 2))
    whole = 4 * model.num_parameters()
    outer = 4 * model.get_input_embeddings().weight.numel() if name == "dense" else 0
    # The weights, the KL reference and AdamW's two states. Tensor parallelism does not split the embedding.
    share = 4 * (whole + outer) / RANKS
    growth = result["growth"]
    over = {phase: max(sizes) - (share if phase == "load" else 0) for phase, sizes in growth.items()}
    figures = {"model": whole, "share": share} | {f"{phase} over share": size for phase, size in over.items()}
    print(f"{name}, MiB:", ", ".join(f"{key} {size / 2**20:.1f}" for key, size in figures.items()))
    assert whole > 8 * BUCKET
    assert share - BUCKET < min(growth["load"]) <= max(growth["load"]) < share + BUCKET
    assert max(growth["files"] + growth["save"] + growth["nccl"][1:]) < BUCKET
    # vLLM takes each tensor in one broadcast, so rank 0 needs room for the largest, in bf16.
    assert growth["nccl"][0] < BUCKET + outer / 2

    before, after = (checkpoint_path(folder / name, step) for step in (1, 2))
    for files in ("*.safetensors", "optimizer/*"):
        torch.testing.assert_close(tensors(after, files), tensors(before, files), rtol=0, atol=0)
    expected = tensors(before, "*.safetensors") | {"lm_head.weight": model.lm_head.weight.detach()}
    expected = {key: value.bfloat16() for key, value in expected.items()}
    torch.testing.assert_close(
        tensors(folder / name / "published", "*.safetensors"), expected, rtol=0, atol=0
    )
    assert result["broadcast"] == {key: checksum(value) for key, value in expected.items()}


def check_recovery(config, results):
    alone = build_learner(config, ONE, None).step(awkward_groups(prompt_length=150), 0)
    for result in results:
        assert result["metrics"] == pytest.approx(alone, rel=1e-3, abs=1e-5)
        for step in result["steps"]:
            assert step["metrics"] == pytest.approx(
                alone | {"train/micro_batch_tokens": 128}, rel=1e-3, abs=1e-5
            )
            assert step["error"] < 1e-4
    failures = [kind for result in results for kind in result["failed"]]
    assert len(failures) == len(results[0]["steps"]) >= 5
    assert ["PeerOutOfMemory" in result["gave_up"] for result in results] == [True, False, True, True]
    return set(failures)


def test_no_rank_exceeds_its_share_by_a_bucket_and_all_recover_when_one_runs_out(
    tmp_path, subtests, monkeypatch
):
    """It is one test, so that one start of the processes serves it."""
    # glibc raises this threshold as it goes, and then keeps a few MiB of freed pieces, which varies by run.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    cases, tiny = {}, save_tiny(tmp_path / "tiny")
    for name, (kind, shape) in (SMALL | LARGE).items():
        model = save_tiny(tmp_path / f"{name}-model", kind, **shape)
        first_checkpoint(model, tmp_path / name)
        cases[name] = config_of(model, RANKS, kl_coef=0.1, tensor_parallel=2 if kind == "llama" else 1)
    cases |= {
        name: config_of(tiny, RANKS, learning_rate=0, **options) for name, options in RECOVERING.items()
    }
    cases["full_disk"] = config_of(tiny, RANKS)
    results = run_cases(tmp_path, cases)
    for name in LARGE:
        with subtests.test(name):
            check_memory(tmp_path, name, results[name][0])
    with subtests.test("recovery"):
        failures = set()
        for name, settings in RECOVERING.items():
            failures |= check_recovery(config_of(tiny, 1, learning_rate=0, **settings), results[name])
        assert failures == {
            "forward",
            "backward",
            "before a collective of data",
            "before a collective of tensor",
        }
    with subtests.test("full disk"):
        result = results["full_disk"][0]
        assert "could not be written: [Errno 27] File too large on another rank" in result["message"]
        assert len(result["scores"]) == 2
        assert not list((tmp_path / "full_disk/checkpoints").iterdir())


@pytest.mark.long
@pytest.mark.parametrize("name", RECOVERING)
def test_the_ranks_recover_at_forty_more_points(tmp_path, tiny_folder, name):
    settings = RECOVERING[name] | {"learning_rate": 0}
    results = run_cases(tmp_path, {"recover_thorough": config_of(tiny_folder, RANKS, **settings)})
    check_recovery(config_of(tiny_folder, 1, **settings), results["recover_thorough"])
