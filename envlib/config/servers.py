"""The `inference` and `api` sections: the inference servers and the rollout API."""

import json
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from envlib.config.fields import (
    API_PORT,
    INFERENCE_PORT,
    LOOPBACK,
    AnyCase,
    Device,
    Dtype,
    Host,
    Listed,
    Section,
    ServerUrl,
    first_gpu,
)

CPU_CACHE_GIB = 2
"""The default KV cache size of either kind of inference server on a CPU."""
GPU_CACHE_SHARE = 0.2
"""The fraction of a GPU's memory that the embedded server's KV cache takes by default."""
DEFAULT_CONTEXT_LENGTH = 8192
"""The context length of a model whose own config does not state one."""

Port = Annotated[int | None, Field(ge=1, le=65535)]
Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)

_FORBIDDEN_VLLM_ARGS = {
    "--host": "vLLM's control routes are unauthenticated, so vLLM stays on loopback",
    "--port": "set inference.port",
    "--api-key": "set openai.api_key, which is never saved",
    "--hf-token": "set HF_TOKEN in the environment",
}


def _as_argument(value: Any) -> str:
    """Convert a flag's value to text. YAML may parse it as a number or a map, which vLLM takes as JSON."""
    try:
        return value if isinstance(value, str) else json.dumps(value, default=str)
    except TypeError:
        raise ValueError("a key of a map is a date, which JSON cannot hold. Quote it") from None


class ServerConfig(Section):
    """The settings of one inference server. These keys are also the flags of `distaff infer`."""

    host: Host = LOOPBACK
    port: Port = Field(
        None,
        description="The port to listen on; further servers use the next ports. Default: a free port under "
        f"`distaff run`, otherwise {INFERENCE_PORT}.",
    )
    device: Device = "auto"
    dtype: Dtype = Field(
        "auto", description="`float32` or `bfloat16`. `auto` is `bfloat16` on a GPU that supports it."
    )
    max_model_len: int | None = Field(None, ge=2, description="The token limit of prompt plus completion.")
    max_sequences: int = Field(64, ge=1, description="The maximum number of sequences decoded together.")
    kv_cache_gib: float | None = Field(
        None,
        gt=0,
        description=f"The KV cache size in GiB. Default: {CPU_CACHE_GIB} on a CPU. On a GPU, the embedded "
        "server takes a fifth of the memory, and vLLM takes what is left of `memory_share`.",
    )
    kv_window: int | None = Field(
        None,
        ge=1,
        le=2**24,
        description="Use sliding-window attention with attention sinks: each token attends to this many "
        "recent tokens and to the sinks. The trainer does the same. Only the embedded server supports this.",
    )
    kv_sinks: int = Field(
        4, ge=0, le=2**24, description="The number of attention sinks: initial tokens that `kv_window` keeps."
    )
    max_body_mib: int = Field(64, ge=1, le=2**16, description="The embedded server's limit on request size.")

    def kv_cache_bytes(self, gpu_bytes: float | None) -> float:
        """Return the KV cache size on a GPU with `gpu_bytes` of memory, or on a CPU if that is `None`.

        This does not apply to vLLM on a GPU, whose cache by default fills the rest of `memory_share`.
        """
        if gpu_bytes is not None and self.kv_cache_gib is None:
            return gpu_bytes * GPU_CACHE_SHARE
        return (self.kv_cache_gib or CPU_CACHE_GIB) * 2**30

    def context_length(self, model_context: int | None) -> int:
        """Return the token limit of a sequence, given the model's `max_position_embeddings`."""
        return self.max_model_len or model_context or DEFAULT_CONTEXT_LENGTH


class InferenceConfig(ServerConfig):
    """The `inference` section: which inference servers a run uses, and how weights are sent to them."""

    backend: Annotated[Literal["embedded", "vllm"], AnyCase] = Field(
        "embedded", description="The kind of inference server to start: `embedded` or `vllm`."
    )
    servers: int = Field(1, ge=1, le=64, description="The number of inference servers to start.")
    urls: Annotated[list[ServerUrl], Listed] = Field(
        [], description="The URLs of running servers of either kind. If set, no server is started."
    )
    gpus: Annotated[list[NonNegativeInt], Listed] = Field(
        [],
        description="The GPU indices to assign to the servers, in order. By default, vLLM servers use "
        "consecutive GPUs starting at `device`, and embedded servers all share `device`.",
    )
    tensor_parallel: int = Field(1, ge=1, le=1024, description="The number of GPUs for each vLLM server.")
    memory_share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The fraction of each GPU's memory that vLLM uses. Default: 0.9, or 0.3 on a GPU shared "
        "with the trainer.",
    )
    colocate: bool = Field(
        False, description="Put the servers to sleep during the training step to free their GPU memory."
    )
    transfer: Annotated[Literal["files", "nccl"], AnyCase] = Field(
        "files", description="How full weights are sent: as `files` in the run directory, or by `nccl`."
    )
    vllm_python: str | None = Field(
        None,
        description="The Python interpreter that has vLLM. By default, Distaff tries its own interpreter, "
        "then that of the `vllm` command, then `.venv-vllm/bin/python`.",
    )
    vllm_args: Annotated[list[Annotated[str, BeforeValidator(_as_argument)]], Words] = Field(
        [], description="Extra flags for vLLM. They come last, so they override Distaff's flags."
    )

    @field_validator("urls")
    @classmethod
    def _check_no_duplicates(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if urls.count(url) > 1:
                raise ValueError(f"{url} is listed twice")
        return urls

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        gpu_count = self.servers * self.tensor_parallel
        if self.urls and self.servers not in (1, len(self.urls)):
            raise ValueError("give `servers` to start, or the `urls` of running ones, but not both")
        if self.gpus and len(self.gpus) != gpu_count:
            raise ValueError(f"gpus must list {gpu_count} GPUs: `servers` times `tensor_parallel`")
        if self.port and self.port + self.servers > 65536:
            raise ValueError(f"{self.servers} servers need ports above 65535. Lower `port`")
        if self.transfer == "nccl" and self.colocate:
            raise ValueError("NCCL cannot send within one GPU. With `colocate`, use `transfer: files`")
        if self.backend == "vllm" and self.kv_window:
            raise ValueError("vLLM does not support kv_window. Remove that key, or use `backend: embedded`")
        if self.backend == "vllm" and self.host != LOOPBACK:
            raise ValueError(f"remove host: {_FORBIDDEN_VLLM_ARGS['--host']}")
        if self.backend != "vllm" and not self.urls:
            for key in ("tensor_parallel", "memory_share", "transfer", "vllm_args"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} needs `backend: vllm`")
        for flag in (argument.partition("=")[0].replace("_", "-") for argument in self.vllm_args):
            if flag in _FORBIDDEN_VLLM_ARGS:
                raise ValueError(f"vllm_args must not contain {flag}: {_FORBIDDEN_VLLM_ARGS[flag]}")
        return self

    def gpus_of(self, server: int) -> list[int]:
        """Return the GPU indices of the inference server with this index."""
        first, size = first_gpu(self.device), self.tensor_parallel
        gpus = self.gpus or list(range(first, first + self.servers * size))
        return gpus[server * size : (server + 1) * size]


class ApiConfig(Section):
    """The `api` section: the rollout API. Every key except `url` is also a flag of `distaff api`."""

    host: Host = LOOPBACK
    port: Port = Field(
        None, description=f"The port to listen on. Default: a free port under `distaff run`, else {API_PORT}."
    )
    url: ServerUrl | None = Field(
        None, description="The URL that manually started processes use, if the API is on another machine."
    )
    keep_steps: int | None = Field(
        None,
        ge=0,
        description="Delete the tokens of groups that are this many steps older than the last checkpoint, "
        "unless a kept checkpoint needs them. Their states and rewards are kept. Default: delete nothing.",
    )
    max_queued: int = Field(10_000, ge=1, le=10**7, description="The maximum number of queued groups.")
    max_body_mib: int = Field(256, ge=1, le=900, description="The request size limit, after decompression.")
