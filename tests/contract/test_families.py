"""Each family of models takes a full update and a LoRA update in a real vLLM, and agrees with the trainer."""

import copy
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from distaff.launcher.vllm import find_python
from tests.checkpoints import FP8, TEXT, quantized_copy, save_adapter, save_family
from tests.servers import VLLM, client_for, disturb, publishing, vllm
from tests.support import plain_logprobs

pytestmark = pytest.mark.vllm

PROMPT = list(range(2, 80))
"""Longer than the sliding windows, and than a chunk of the scans."""
BF16_ONLY = ("qwen3_5_text", "qwen3_5", "gpt_oss")
"""vLLM's CPU kernels for the gated delta rule and for sinks take no fp32."""
OWN_LOADER = ("granitemoehybrid", "gpt_oss")
"""A vLLM with LoRA enabled cannot reload these, so they need two starts. No run mixes the two updates."""
STAND_IN_TORCHVISION = """
import sys
from unittest.mock import MagicMock

__version__ = "0.28.0"
for name in ("io", "ops", "transforms", "transforms.functional", "transforms.v2", "transforms.v2.functional"):
    sys.modules[f"torchvision.{name}"] = MagicMock()
"""


@pytest.fixture(autouse=True)
def vllm_environment(tmp_path, monkeypatch):
    """vLLM imports torchvision for Qwen3.5 and Gemma 3, and never calls it for text.

    PyPI's torchvision does not load beside a CPU build of torch, so an empty one stands in there.
    """
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))  # or gpt-oss may download a vocabulary
    find = "import importlib.util as util; assert util.find_spec('torchvision')"
    if subprocess.run([find_python(VLLM["vllm_python"]), "-c", find], capture_output=True).returncode:
        (package := tmp_path / "packages/torchvision").mkdir(parents=True)
        (package / "__init__.py").write_text(STAND_IN_TORCHVISION)
        monkeypatch.setenv(
            "PYTHONPATH", str(package.parent), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
        )


@torch.no_grad()
def mismatch(model, completion):
    """Against transformers' plainest attention, which alone has sinks and soft caps."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    expected = plain_logprobs(model, PROMPT, completion.token_ids, 0.7)
    return np.abs(np.array(completion.logprobs) - expected.numpy()).mean()


async def assert_takes_updates(url, folder, scratch, limit, **trainer):
    model, publisher = publishing([url], folder, scratch, trainer=trainer)
    client = client_for(url)
    for version in range(2):
        before = copy.deepcopy(model)
        disturb(model)
        publisher.publish(version)
        completion = await client.generate(PROMPT, max_tokens=24, temperature=0.7, seed=0, version=version)
        gap, stale_gap = mismatch(model, completion), mismatch(before, completion)
        print(f"{trainer}: {gap:.1e} from the trainer, {stale_gap:.1e} from its previous weights")
        assert gap < limit < stale_gap / 4


@pytest.mark.parametrize(
    ("kind", "updates"),
    [
        *((kind, "lora+full") for kind in [*TEXT, "qwen3_5", "gemma3"] if kind not in OWN_LOADER),
        *((kind, update) for kind in OWN_LOADER for update in ("lora", "full")),
    ],
)
async def test_a_family_takes_updates(kind, updates, tmp_path):
    folder, lora = save_family(tmp_path / "model", kind), {"lora_rank": 4} if "lora" in updates else {}
    dtype, limit = ("bfloat16", 0.04) if kind in BF16_ONLY else ("float32", 1e-4)
    with vllm(folder, tmp_path / "vllm.log", lora, max_model_len=512, dtype=dtype) as url:
        if lora:
            await assert_takes_updates(url, folder, tmp_path, limit, **lora)
        if "full" in updates:
            await assert_takes_updates(url, folder, tmp_path, limit)


@pytest.mark.parametrize("trainer", [{}, {"lora_rank": 4, "load_in_4bit": True}], ids=["full", "4-bit"])
async def test_an_adapter_on_an_fp8_base_takes_updates(tmp_path, trainer):
    """vLLM starts on a plain copy, which is all that a LoRA update is applied to."""
    plain, adapter = save_family(tmp_path / "plain", "llama"), tmp_path / "adapter"
    save_adapter(plain, adapter)
    quantized_copy(plain, tmp_path / "fp8", *FP8)
    shutil.copytree(tmp_path / "fp8", plain, dirs_exist_ok=True)
    with vllm(str(adapter), tmp_path / "vllm.log", trainer, max_model_len=512) as url:
        await assert_takes_updates(url, str(adapter), tmp_path, 1e-4, **trainer)
