"""The command that starts vLLM. `tests/contract` runs it."""

import shlex
import sys

import pytest

from envlib.errors import DistaffError
from envlib.settings import load_config
from launcher.vllm import find_python, vllm_environment, vllm_flags


@pytest.fixture
def started_with(tiny_folder, monkeypatch):
    def started_with(*overrides, index=0, on_cpu=False):
        config = load_config(None, [f"model={tiny_folder}", "inference.backend=vllm", *overrides])
        return shlex.join(vllm_flags(config, index, 1234, on_cpu)), vllm_environment(config, index, on_cpu)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return started_with


def test_on_the_trainers_gpu_it_sleeps_and_takes_a_share(started_with):
    flags, environment = started_with(
        "inference.colocate=true", "trainer.lora_rank=20", "openai.api_key=hunter2"
    )
    for flag in (
        "--host 127.0.0.1",
        "--enable-sleep-mode",
        "--gpu-memory-utilization 0.3",
        "--max-lora-rank 32",
    ):
        assert flag in flags
    assert (environment["VLLM_API_KEY"], "hunter2" in flags) == ("hunter2", False)
    assert environment["VLLM_SERVER_DEV_MODE"] == environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


def test_each_server_gets_its_own_gpus_among_the_visible_ones(started_with, monkeypatch):
    settings = ["inference.servers=2", "inference.tensor_parallel=2", "inference.gpus=[1, 2, 3, 4]"]
    flags, environment = started_with(
        *settings, "inference.transfer=nccl", "inference.vllm_args=[--seed, 3]", index=1
    )
    assert "--gpu-memory-utilization 0.9 --tensor-parallel-size 2" in flags
    assert flags.endswith("""--weight-transfer-config '{"backend": "nccl"}' --seed 3""")
    assert environment["CUDA_VISIBLE_DEVICES"] == "3,4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert started_with(*settings)[1]["CUDA_VISIBLE_DEVICES"] == "5,6"
    with pytest.raises(DistaffError, match="GPU 4, but CUDA_VISIBLE_DEVICES has 4"):
        started_with(*settings, index=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["inference.colocate=true", "max_staleness=1"], "set max_staleness to 0"),
        (["inference.colocate=true", "inference.transfer=nccl"], "within one GPU"),
        (["trainer.lora_rank=8", "inference.transfer=nccl"], "travels as a file"),
        (["inference.gpus=0,1", "inference.servers=2", "inference.transfer=nccl"], "Leave the trainer's out"),
        (["inference.vllm_args=--seed 1 --port 2"], "set inference.port"),
        (["inference.tensor_parallel=2", "inference.gpus=[0]"], "gpus must list 2"),
        (["inference.backend=embedded", "inference.memory_share=0.5"], "needs `backend: vllm`"),
        (["inference.vllm_args=[--host=0.0.0.0]"], "stays on loopback"),
        (["inference.vllm_args=[--api_key, hunter2]"], "set openai.api_key"),
        (["inference.urls=127.0.0.1:8000"], "http://HOST:PORT"),
        (["inference.urls=http://me:hunter2@127.0.0.1:1"], "no user or password"),
        (["inference.urls=http://127.0.0.1:1/v1/, http://127.0.0.1:1"], "listed twice"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(started_with, overrides, message):
    with pytest.raises(DistaffError, match=message) as refusal:
        started_with(*overrides)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("given", [sys.executable, "/no/such/python"])
def test_a_python_without_vllm_is_refused(given):
    with pytest.raises(DistaffError, match="is no Python that has vLLM"):
        find_python(given)
