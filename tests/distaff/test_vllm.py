"""The command that starts vLLM. `tests/contract` runs it."""

import json
import shlex
import sys
import time
import tomllib

import pytest
import torch

from distaff.launcher.servers import with_ports
from distaff.launcher.supervisor import Supervisor, encode_startup_payload
from distaff.launcher.vllm import ENTRY, find_python, vllm_environment, vllm_flags
from envlib.config.loading import load_config
from envlib.runtime.errors import DistaffError
from envlib.runtime.memory_lock import FOLDER_VARIABLE, MemoryLock
from tests.support import ROOT, wait_until
from trainer.weight_sync.servers import ServerGroup, in_background
from trainer.weight_sync.vllm_flags import NEWEST, OLDEST

STAND_IN_TORCH = """
from types import SimpleNamespace as _
version = _(hip=None)
cuda = _(device_count=lambda: 2, get_device_capability=lambda number: [(7, 5), (9, 0)][number])
"""
STAND_IN_SERVER = """
import http.server, json, pathlib, signal, sys, time
folder, port = pathlib.Path(__file__).parents[4], sys.argv[sys.argv.index("--port") + 1]

def clean_up(*_):
    time.sleep(0.3)
    (folder / f"cleaned-{port}").touch()
    sys.exit()

signal.signal(signal.SIGTERM, clean_up)
(folder / "flags").write_text(json.dumps(sys.argv))
(folder / "flags").rename(folder / f"started-{port}")
while not (folder / f"profiled-{port}").exists():
    time.sleep(0.02)

def stuck_engine():
    time.sleep(500)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/weight_info" and (folder / "stuck").exists():
            stuck_engine()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"weight_version": "default"}')

http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
"""


def stand_in_python(folder, version="0.36.0"):
    """An interpreter whose torch sees a T4 and an H100, and whose vLLM starts when it is told to."""
    entry = folder / f"{ENTRY.replace('.', '/')}.py"
    entry.parent.mkdir(parents=True)
    entry.write_text(STAND_IN_SERVER)
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/_version.py").write_text(f"__version__ = '{version}'")
    (folder / "torch.py").write_text(STAND_IN_TORCH)
    (python := folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"')
    python.chmod(0o700)
    return str(python)


@pytest.fixture
def started_with(tiny_folder, monkeypatch):
    def started_with(*overrides, index=0, on_cpu=False, bf16=True):
        config = load_config(None, [f"model={tiny_folder}", "inference.backend=vllm", *overrides])
        flags = vllm_flags(config, index, 1234, on_cpu, bf16)
        return shlex.join(flags), vllm_environment(config, index, on_cpu)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return started_with


def test_on_the_trainers_gpu_vllm_sleeps_and_takes_a_share(started_with):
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
        (["trainer.lora_rank=8", "inference.transfer=nccl"], "sent as a file"),
        (
            ["inference.gpus=0,1", "inference.servers=2", "inference.transfer=nccl"],
            "Remove the trainer's GPUs",
        ),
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


@pytest.mark.parametrize("python", [sys.executable, "/no/such/python"])
def test_a_python_without_vllm_is_refused(python):
    with pytest.raises(DistaffError, match="has no vLLM"):
        find_python(python)


def test_vllms_limits_on_stop_strings_and_idle_connections_are_lifted(started_with, monkeypatch):
    environment = started_with()[1]
    assert (environment["VLLM_MAX_STOP_STRINGS"], environment["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"]) == (
        "1024",
        "75",
    )
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "2")
    assert started_with()[1]["VLLM_MAX_STOP_STRINGS"] == "2"


@pytest.mark.parametrize(
    ("overrides", "bf16", "dtype"),
    [
        ([], True, "bfloat16"),
        ([], False, "float32"),
        (["trainer.lora_rank=8"], False, "float16"),
        (["inference.dtype=bfloat16"], False, None),
        (["inference.dtype=float32", "trainer.lora_rank=8"], True, None),
    ],
)
def test_vllm_gets_a_dtype_that_its_gpu_and_its_kernels_have(started_with, overrides, bf16, dtype):
    if dtype:
        assert f"--dtype {dtype} " in started_with(*overrides, bf16=bf16)[0]
    else:
        with pytest.raises(DistaffError, match=r"inference\.dtype.* auto"):
            started_with(*overrides, bf16=bf16)


def test_a_vllm_that_is_too_old_is_refused_before_anything_starts(tmp_path):
    settings = ["inference.backend=vllm", f"inference.vllm_python={stand_in_python(tmp_path, '0.29.0+cpu')}"]
    with pytest.raises(DistaffError, match=r"has vLLM 0\.29\.0\+cpu, but Distaff needs vLLM 0\.30 to 0\.36"):
        with_ports(load_config(None, settings))


def test_the_nccl_extra_installs_a_supported_vllm():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"vllm>=0.{OLDEST[1]},<0.{NEWEST[1] + 1}" in extras["nccl"]


def test_vllm_gets_time_to_clean_up_when_the_run_ends(tiny_folder, tmp_path):
    """If vLLM is killed at once, its shared memory stays in /dev/shm."""
    settings = ["inference.backend=vllm", f"inference.vllm_python={stand_in_python(tmp_path)}"]
    config = with_ports(load_config(None, [f"model={tiny_folder}", *settings]))
    startup_payload = encode_startup_payload(config, tmp_path)
    with Supervisor(tmp_path / "logs", startup_payload) as supervisor:
        supervisor.start("the server", "infer")
        wait_until(lambda: list(tmp_path.glob("started-*")))
    assert list(tmp_path.glob("cleaned-*"))


def test_a_start_and_a_step_never_overlap_on_one_gpu(tiny_folder, tmp_path, monkeypatch):
    """Servers 0 and 1 share the trainer's GPU, and server 2 has its own."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "logs"))
    settings = ["backend=vllm", "servers=3", "gpus=0,0,1", f"vllm_python={stand_in_python(tmp_path)}"]
    config = with_ports(load_config(None, [f"model={tiny_folder}", *(f"inference.{s}" for s in settings)]))
    ports = [url.rpartition(":")[2] for url in config.inference_urls]
    servers = ServerGroup(config, supervised=True)

    def started():
        return [n for n, port in enumerate(ports) if (tmp_path / f"started-{port}").exists()]

    def finish_profiling(number):
        (tmp_path / f"profiled-{ports[number]}").touch()

    def dtype_of(number):
        flags = json.loads((tmp_path / f"started-{ports[number]}").read_text())
        return flags[flags.index("--dtype") + 1]

    startup_payload = encode_startup_payload(config, tmp_path)
    with Supervisor(tmp_path / "logs", startup_payload) as supervisor:
        children = [supervisor.start(f"server {n}", "infer", str(n)) for n in range(3)]
        claim = in_background(lambda: servers.claim_memory(torch.device("cuda")))
        wait_until(lambda: len(started()) >= 2 and all("waiting" in c.log.read_text() for c in children))
        first = started()[0]
        finish_profiling(2)
        time.sleep(0.5)
        assert (started(), dtype_of(first), dtype_of(2)) == ([first, 2], "float32", "bfloat16")
        finish_profiling(first)
        wait_until(lambda: len(started()) == 3)
        assert not claim.done(), "the trainer must not load its model before every server has started"
        finish_profiling(1 - first)
        claim.result(60)

        for number in (0, 2):  # they die during a step
            supervisor.stop(children[number])
            for path in tmp_path.glob(f"*-{ports[number]}"):
                path.unlink()
            supervisor.start(f"server {number}", "infer", str(number))
        wait_until(lambda: 2 in started() and MemoryLock(["cuda:0"]).is_wanted())
        time.sleep(0.5)
        assert started() == [1, 2]
        between_steps = in_background(servers.read_versions)
        wait_until(lambda: 0 in started())
        time.sleep(0.5)
        assert not between_steps.done()
        finish_profiling(0)
        assert list(between_steps.result(60)) == servers.all[:2]
