"""Estimates whether the processes of a run fit in memory together, for `distaff doctor`."""

import os
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distaff.doctor.trainer_memory import ModelShape, dtype_size, persistent_bytes, step_bytes
from distaff.environments import resolve_environments
from distaff.launcher.vllm import memory_share
from environments.punchline import LOCAL_REWARD_MODEL, PunchlineConfig
from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError
from modellib.loading import pick_device
from trainer.oom import memory_saving_advice

GIB = 2**30
RUNTIME_BYTES = {True: 1.5 * GIB, False: 0.5 * GIB}
"""The memory that a torch process uses besides its tensors, keyed by whether it runs on a GPU."""
VLLM_WORKSPACE = 3 * GIB

MemoryUse = tuple[float, float]
"""Memory use in bytes: while sampling, and during the training step."""


@dataclass(frozen=True)
class Estimate:
    """The estimated memory use of each component on the trainer's first device, which is the fullest."""

    parts: dict[str, MemoryUse]
    cached_tokens: float | None
    """The capacity of vLLM's KV cache in tokens, or `None` unless the launcher starts vLLM on a GPU."""

    @property
    def totals(self) -> MemoryUse:
        return sum(use[0] for use in self.parts.values()), sum(use[1] for use in self.parts.values())


def report_memory(config: RunConfig, gpu_gib: float | None, tokens: int | None) -> None:
    """Print the estimate, and raise an error with advice if the run may not fit.

    `gpu_gib` selects a hypothetical GPU instead of this machine. `tokens` is the length of the longest
    sample, and defaults to the context length.
    """
    gpu = gpu_gib is not None or _has_gpu(config)
    capacity = gpu_gib * GIB if gpu_gib else _capacity(config, gpu)
    shape = ModelShape.of(config.required_model())
    context = config.inference.context_length(getattr(shape.config, "max_position_embeddings", None))
    tokens = tokens or context
    result = estimate(config, shape, gpu, capacity, tokens)
    console = Console(highlight=False, markup=False)
    table = Table("GiB", "while sampling", "in the step", box=None)
    for name, use in [*result.parts.items(), ("total", result.totals)]:
        table.add_row(Text(name), *(f"{size / GIB:.1f}" for size in use))
    hardware = f"{'a GPU' if gpu else 'this machine'} of {capacity / GIB:.0f} GiB"
    console.print(f"Estimate for {config.model} on {hardware}, for samples up to {tokens:,} tokens.", table)
    if result.cached_tokens is not None:
        console.print(f"vLLM's KV cache has room for {max(0, result.cached_tokens):,.0f} tokens.")
        if result.cached_tokens < context:
            raise DistaffError(
                "vLLM's KV cache cannot hold one full-length sequence. Raise inference.memory_share or "
                "inference.tensor_parallel, or lower inference.max_model_len"
            )
    sampling, stepping = result.totals
    if stepping > capacity:
        advice = memory_saving_advice(config)
        raise DistaffError(f"the step may not fit. If samples are shorter, pass --tokens. Otherwise {advice}")
    if sampling > capacity:
        raise DistaffError(
            "the servers may not fit beside the trainer. Lower inference.memory_share or kv_cache_gib"
        )
    console.print("The run should fit.")


def could_start(config: RunConfig) -> bool:
    """Return whether the run's processes fit on this machine before the first training step."""
    gpu = _has_gpu(config)
    capacity = _capacity(config, gpu)
    return estimate(config, ModelShape.of(config.required_model()), gpu, capacity, 1).totals[0] <= capacity


def estimate(config: RunConfig, shape: ModelShape, gpu: bool, capacity: float, tokens: int) -> Estimate:
    """Estimate memory use on a device with `capacity` bytes, for samples of up to `tokens` tokens."""
    inference, copies = config.inference, 1 if gpu else config.trainer.ranks
    persistent = persistent_bytes(shape, config.trainer, gpu) | {"runtime": RUNTIME_BYTES[gpu]}
    if teacher := config.teacher.local_model:
        weights = dtype_size(config.trainer.dtype, gpu) * ModelShape.of(teacher).parameters
        persistent["teacher"] = weights / config.trainer.ranks
    parts: dict[str, MemoryUse] = {
        f"trainer: {name}": (size * copies,) * 2 for name, size in persistent.items()
    }
    step = step_bytes(shape, config.trainer, gpu, tokens)
    parts |= {f"trainer: {name}": (0, size * copies) for name, size in step.items()}
    embedded = inference.backend == "embedded"
    one_device = embedded and not inference.gpus  # embedded servers share a device unless each is given a GPU
    frees_memory = inference.colocate and (gpu or (embedded and not config.trainer.lora_rank))
    cache_sizes = []
    for server in range(0 if inference.urls else inference.servers):
        awake, cache_tokens = _server_bytes(config, shape, gpu, capacity, server)
        cache_sizes += [] if cache_tokens is None else [cache_tokens]
        if not gpu or config.trainer.gpus().start in inference.gpus_of(0 if one_device else server):
            parts[f"inference server {server}"] = (awake, RUNTIME_BYTES[gpu] if frees_memory else awake)
    if not gpu:
        parts["environments and the API"] = (RUNTIME_BYTES[gpu] * len(config.env),) * 2
    return Estimate(parts | _reward_models(config, gpu), min(cache_sizes, default=None))


def _server_bytes(
    config: RunConfig, shape: ModelShape, gpu: bool, capacity: float, server: int
) -> tuple[float, float | None]:
    """Return the bytes that a server uses while awake and, for vLLM on a GPU, its KV cache size in tokens."""
    inference = config.inference
    dtype_bytes = dtype_size(inference.dtype, gpu)
    weights = dtype_bytes * shape.parameters / inference.tensor_parallel
    if config.trainer.load_in_4bit and inference.backend == "embedded":
        weights = shape.bytes_in_4bit(dtype_bytes)
    cache = inference.kv_cache_bytes(capacity if gpu else None)
    if not gpu or inference.backend != "vllm":
        return weights + cache + RUNTIME_BYTES[gpu], None
    if inference.kv_cache_gib is None:
        cache = memory_share(config, server) * capacity - weights - VLLM_WORKSPACE
    cache_tokens = cache * inference.tensor_parallel / max(1, dtype_bytes * shape.kv_elements)
    return weights + cache + VLLM_WORKSPACE, cache_tokens


def _reward_models(config: RunConfig, gpu: bool) -> dict[str, MemoryUse]:
    """Estimate the memory of local reward models. Only those of the shipped environments are known."""
    parts = {}
    for name, env in resolve_environments(config).items():
        settings = env.config
        if not isinstance(settings, PunchlineConfig) or settings.reward_base_url:
            continue
        if not gpu or settings.reward_device != "cpu":
            shape = ModelShape.of(settings.reward_model or LOCAL_REWARD_MODEL)
            weights = dtype_size(settings.reward_dtype, gpu) * shape.parameters
            parts[f"{name}: reward model"] = (weights + 2 * RUNTIME_BYTES[gpu],) * 2
    return parts


def _has_gpu(config: RunConfig) -> bool:
    return config.trainer.device != "cpu" and pick_device("auto").type == "cuda"


def _capacity(config: RunConfig, gpu: bool) -> float:
    if gpu:
        return torch.cuda.get_device_properties(pick_device(config.trainer.device)).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
