"""Starts vLLM in its own Python environment, with the flags that a run needs."""

import contextlib
import importlib.util
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Thread

import httpx
import psutil

from distaff.launcher.startup import reserve_memory_until_up
from envlib.config import APIServerConfig, RunConfig, loopback_url
from envlib.config.fields import resolve_dtype
from envlib.config.loading import validate
from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import base_folder, model_folder, trusts_remote_code
from envlib.runtime.redaction import run_token
from modellib.checkpoints.model_config import is_multimodal, text_config
from trainer.weight_sync import served_checkpoint
from trainer.weight_sync.vllm_flags import PLUGIN_FOLDER, REPACK, check_version, vllm_lora_rank

log = logging.getLogger("distaff")

# The `vllm serve` command fails to start in some builds, but the module behind it starts in all.
ENTRY = "vllm.entrypoints.launchers.api_server.entry"
EXIT_SECONDS = 5
OWN_GPU_SHARE, SHARED_GPU_SHARE = 0.9, 0.3
KEEP_ALIVE_SECONDS = 75
MAX_STOPS = 1024
PROBE_SECONDS = 0.5
BUSY_CPU_SHARE = 0.03
"""A starting vLLM that uses more than this share of one core counts as making progress."""

# Importing vLLM takes many seconds, so this script reads the version file behind its /version route.
_VERSION_SCRIPT = """
import importlib.util, pathlib, runpy
path = pathlib.Path(importlib.util.find_spec("vllm").origin).with_name("_version.py")
print(runpy.run_path(str(path))["__version__"] if path.exists() else "unknown")
"""
# Prints whether each GPU supports bf16 natively, by the rule that both vLLM and the trainer use.
_BF16_SCRIPT = """
import json, torch
numbers = range(torch.cuda.device_count())
print(json.dumps([bool(torch.version.hip) or torch.cuda.get_device_capability(n)[0] >= 8 for n in numbers]))
"""


def find_python(configured: str | None) -> str:
    """Return a Python interpreter that has a supported vLLM. `configured` is `inference.vllm_python`.

    Symbolic links are not resolved, because a virtual environment's interpreter is a link.
    """
    if configured:
        path = Path(configured).expanduser()
        candidates = [str(path / "bin/python" if path.is_dir() else path)]
    else:
        candidates = [sys.executable] if importlib.util.find_spec("vllm") else []
        if command := shutil.which("vllm"):
            candidates.append(str(Path(command).resolve().with_name("python")))
        candidates.append(".venv-vllm/bin/python")
    for python in filter(None, map(shutil.which, candidates)):
        if version := installed_version(python):
            check_version(version, python)  # the trainer warns about a version that is too new
            return str(Path(python).absolute())
    problem = f"inference.vllm_python ({configured}) has no vLLM" if configured else "vLLM was not found"
    raise DistaffError(
        f"{problem}. Install vLLM in an environment of its own, and set inference.vllm_python to that "
        "environment's python; or give running servers as inference.urls"
    )


def installed_version(python: str) -> str:
    """Return the version of this interpreter's vLLM, or an empty string if it has none."""
    return _run_script(python, _VERSION_SCRIPT)


def run_vllm(config: RunConfig, index: int, port: int, run_dir: Path = Path()) -> None:
    """Run the vLLM server with this index, and exit with its status.

    vLLM runs as a child in this process's group, so it stops with the launcher like every other role.
    A model that vLLM cannot train from as it is stored gets a plain copy in `run_dir`.
    """
    python = find_python(config.inference.vllm_python)
    has_bf16 = _bf16_support(python)
    on_cpu, gpus = not has_bf16, config.inference.gpus_of(index)
    if (device := config.inference.device) != "auto" and (device == "cpu") != on_cpu:
        raise DistaffError(f"inference.device is {device}, but the vLLM in {python} cannot use that device")
    environment = vllm_environment(config, index, on_cpu)
    if not on_cpu and max(gpus) >= len(has_bf16):
        raise DistaffError(f"vLLM needs GPU {max(gpus)}, but it sees {len(has_bf16)}. Check inference.gpus")
    bf16 = not on_cpu and all(has_bf16[gpu] for gpu in gpus)
    folder = served_checkpoint.served_folder(config, run_dir, on_cpu, _vllm_dtype(config, on_cpu, bf16))
    flags = vllm_flags(config, index, port, on_cpu, bf16, folder)
    command = [python, "-P", "-m", ENTRY, *flags]
    log.info("starting %s", shlex.join(command))
    devices = ["cpu"] * config.inference.colocate if on_cpu else [f"cuda:{gpu}" for gpu in gpus]
    reserve_memory_until_up(devices, loopback_url(port), config.wait_timeout)
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
    Thread(target=_report_progress, args=[loopback_url(port)], daemon=True).start()
    status = _wait_for_exit(process, loopback_url(port))
    if status == -signal.SIGKILL:
        signal.raise_signal(signal.SIGKILL)  # so that the launcher reports a likely out-of-memory kill
    sys.exit(128 - status if status < 0 else status)


@heartbeat.watched(by_stack=False)
def _report_progress(url: str) -> None:
    """Beat whenever vLLM's engine answers, or, before its port is open, whenever vLLM computes.

    `/health` would not do, because the front end answers it even while the engine is stuck. The engine
    answers `/weight_info` itself, between two forward passes.
    """
    used = 0.0
    with httpx.Client(base_url=url, trust_env=False, timeout=None) as http:
        while True:
            try:
                http.get("/weight_info")
                heartbeat.beat()
            except httpx.TransportError:
                before, used = used, _cpu_seconds_of_descendants()
                if abs(used - before) > BUSY_CPU_SHARE * PROBE_SECONDS:
                    heartbeat.beat()
            time.sleep(PROBE_SECONDS)


def _cpu_seconds_of_descendants() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


@heartbeat.idle()
def _wait_for_exit(process: subprocess.Popen[bytes], url: str) -> int:
    """Wait for vLLM to exit, and return its exit status.

    When its engine dies, vLLM may close its port and then wait forever on old requests. In that case, kill it
    and raise an error.
    """
    was_up = False
    with httpx.Client(base_url=url, trust_env=False, timeout=10) as http:
        while True:
            try:
                up = http.get("/health").is_success
            except httpx.TransportError as error:
                up = was_up and not isinstance(error, httpx.ConnectError)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(EXIT_SECONDS if was_up and not up else 1)
            if was_up and not up:
                process.kill()
                raise DistaffError("vLLM's engine has died. The lines above say why")
            was_up = up


def memory_share(config: RunConfig, index: int) -> float:
    """Return the fraction of each GPU's memory that the vLLM server with this index may use."""
    default = SHARED_GPU_SHARE if config.shares_a_gpu(index) else OWN_GPU_SHARE
    return config.inference.memory_share or default


def _vllm_dtype(config: RunConfig, on_cpu: bool, bf16: bool) -> str:
    dtype, lora = config.inference.dtype, config.trainer.lora_rank > 0
    if on_cpu:
        needs_bf16 = served_checkpoint.needs_bf16_on_cpu(base_folder(config.required_model()))
        if needs_bf16 and dtype == "float32":
            raise DistaffError("on a CPU, vLLM runs this model only in bf16. Set inference.dtype to auto")
        return resolve_dtype(dtype, native_bf16=needs_bf16)
    if dtype == "bfloat16" and not bf16:
        raise DistaffError("inference.dtype is bfloat16, which vLLM refuses on this GPU. Set it to auto")
    if dtype == "float32" and lora:
        raise DistaffError("on a GPU, vLLM has no LoRA kernels for float32. Set inference.dtype to auto")
    return "float16" if dtype == "auto" and lora and not bf16 else resolve_dtype(dtype, bf16)


def vllm_flags(
    config: RunConfig, index: int, port: int, on_cpu: bool, bf16: bool = True, folder: Path | None = None
) -> list[str]:
    """Return vLLM's arguments. `bf16` says whether its GPUs support bf16, which a T4 or V100 does not.

    `folder` is what vLLM loads, by default the model's own folder.
    """
    inference, name, lora_rank = config.inference, config.required_model(), config.trainer.lora_rank
    folder = folder or model_folder(name)
    architecture = text_config(folder)
    # vLLM caches the prefixes of a hybrid model only with chunked prefill, which is off on a CPU.
    caches_prefixes = not (on_cpu and served_checkpoint.is_hybrid(folder))
    # vLLM prepares every layer for LoRA unless told otherwise, and on a CPU it fails at the experts.
    names_targets = lora_rank and on_cpu and architecture.get("num_experts_per_tok")
    needs_plugin = on_cpu or served_checkpoint.skips_weights_on_reload(architecture.get("model_type", ""))
    # vLLM's rotary kernel for CPUs misreads the shape in which LFM2 passes its queries and keys.
    plain_rotary = on_cpu and architecture.get("model_type", "").startswith("lfm2")
    flags = {
        # A local folder gives vLLM the same revision as the trainer, and needs no network.
        "model": folder.resolve(),
        "served-model-name": name,
        "host": "127.0.0.1",
        "port": port,
        "dtype": _vllm_dtype(config, on_cpu, bf16),
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "load-format": "safetensors",
        "trust-remote-code": trusts_remote_code(),
        "language-model-only": is_multimodal(folder),
        "enable-prefix-caching": caches_prefixes,
        "no-enable-prefix-caching": not caches_prefixes,
        "disable-uvicorn-access-log": True,
        "max-num-seqs": inference.max_sequences,
        "max-model-len": inference.max_model_len,
        "kv-cache-memory-bytes": (on_cpu or inference.kv_cache_gib) and int(inference.kv_cache_bytes(None)),
        "gpu-memory-utilization": not on_cpu and memory_share(config, index),
        "tensor-parallel-size": inference.tensor_parallel,
        "enforce-eager": on_cpu,
        "compilation-config": plain_rotary and json.dumps({"custom_ops": ["-rotary_embedding"]}),
        "no-enable-chunked-prefill": on_cpu,  # on a CPU, a chunked prefill of a seeded request crashes vLLM
        "block-size": on_cpu and 32,  # the default of 128 would keep short prompts out of the prefix cache
        "enable-sleep-mode": inference.colocate and not on_cpu,
        "enable-lora": lora_rank > 0,
        "max-lora-rank": lora_rank and vllm_lora_rank(lora_rank),
        "lora-target-modules": names_targets and served_checkpoint.dense_layer_names(folder),
        "enable-return-routed-experts": config.trainer.routing_replay,
        "worker-extension-cls": needs_plugin and REPACK,
        "weight-transfer-config": inference.transfer == "nccl" and json.dumps({"backend": "nccl"}),
    }
    arguments = []
    for flag, value in flags.items():
        if value:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += [f"--{flag}", *map(str, values)]
    return arguments + inference.vllm_args


def vllm_environment(config: RunConfig, index: int, on_cpu: bool) -> dict[str, str]:
    """Return vLLM's environment variables. The user's override the defaults, but not the required ones."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # By default vLLM closes an idle connection after 5 s, which can race with a client's next request.
    defaults["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = str(KEEP_ALIVE_SECONDS)
    defaults["PYTHONFAULTHANDLER"] = "1"  # so that the processes of a stalled vLLM log their stacks
    defaults |= dict.fromkeys(["VLLM_MAX_STOP_STRINGS", "VLLM_MAX_STOP_TOKEN_IDS"], str(MAX_STOPS))
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    # With thread binding, vLLM would reserve a core even though it takes turns with the trainer.
    defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if on_cpu else {}
    required = {"VLLM_SERVER_DEV_MODE": "1"}
    required["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PLUGIN_FOLDER), os.environ.get("PYTHONPATH")]))
    if python := config.inference.vllm_python:  # vLLM compiles kernels with its own environment's tools
        required["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
    if not on_cpu:
        required["CUDA_VISIBLE_DEVICES"] = _cuda_visible_devices(config.inference.gpus_of(index))
    if config.trainer.lora_rank:
        required["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    api_key = validate(APIServerConfig, config.openai, "openai.").api_key
    if key := api_key.get_secret_value() if api_key else run_token():
        required["VLLM_API_KEY"] = key
    return defaults | dict(os.environ) | required


def _cuda_visible_devices(gpus: list[int]) -> str:
    """Return `CUDA_VISIBLE_DEVICES` for `gpus`, which index this process's visible GPUs, as in torch."""
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return ",".join(map(str, gpus))
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    if max(gpus) >= len(names):
        raise DistaffError(
            f"vLLM needs GPU {max(gpus)}, but CUDA_VISIBLE_DEVICES has {len(names)}. Check inference.gpus"
        )
    return ",".join(names[gpu] for gpu in gpus)


def _bf16_support(python: str) -> list[bool]:
    """Return, for each GPU that this interpreter sees, whether it supports bf16 natively."""
    try:
        return json.loads(_run_script(python, _BF16_SCRIPT))
    except ValueError:
        raise DistaffError(
            f"torch does not start in {python}, so vLLM cannot. To see why, run "
            f"`{python} -c 'import torch; torch.cuda.init()'`"
        ) from None


def _run_script(python: str, code: str) -> str:
    """Run `code` in another interpreter. Return its last line of output, or an empty string if it fails."""
    try:
        result = subprocess.run([python, "-P", "-c", code], capture_output=True, text=True)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.strip().rpartition("\n")[2]
