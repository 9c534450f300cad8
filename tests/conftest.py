import os
import sys

os.environ |= {"WANDB_MODE": "offline", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"WANDB_ERROR_REPORTING": "false", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# Tiny models gain nothing from threads, and several run at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles the source anew

import pytest
import torch

from envlib.config import InferenceConfig
from server.inference.app import build_app, load
from tests.support import save_tiny, serving


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def completions(tiny_folder):
    loaded = load(tiny_folder, InferenceConfig(device="cpu", max_model_len=1024))
    yield loaded
    loaded.engine.close()


@pytest.fixture
def inference_url(completions):
    with serving(build_app(completions)) as url:
        yield url
