"""Every config key, defined once. The descriptions feed `--help` and `docs/config.md`."""

import ipaddress
import json
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    SecretStr,
    field_validator,
    model_validator,
)

from envlib.errors import DistaffError
from envlib.keys import TOKEN_VARIABLE, is_secret, without_secrets

CONFIG_FORMAT = 1
LOOPBACK = "127.0.0.1"
API_PORT = 8000
INFERENCE_PORT = 9001
FREE = "free"
"""In a key's `Annotated`, says that it may change when a run is resumed."""

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Algorithm = Literal["grpo", "rloo", "dr_grpo", "gspo", "cispo"]
Aggregation = Literal["token", "episode", "constant"]
Estimator = Literal["k1", "k2", "k3"]
Dtype = Annotated[Literal["auto", "float32", "bfloat16"], AnyCase]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase]
Listed = BeforeValidator(
    lambda value: str(value).replace(",", " ").split() if isinstance(value, str | int) else value
)
"""A list may also be one value, or several with commas or spaces between them."""
Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
Beta = Annotated[float, Field(ge=0, lt=1)]

_ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"aggregation": "constant"},
    "gspo": {"aggregation": "episode", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}
_NOT_VLLM_ARGS = {
    "--host": "vLLM's control routes take no key, so it stays on loopback",
    "--port": "set inference.port",
    "--api-key": "set openai.api_key, which is never saved",
    "--hf-token": "set HF_TOKEN in the environment",
}


def _argument(value: Any) -> str:
    """YAML reads a flag's value as a number or a map, which vLLM wants as JSON."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _host(value: str) -> str:
    try:
        return LOOPBACK if value.lower() == "localhost" else str(ipaddress.ip_address(value))
    except ValueError:
        raise ValueError("must be an IP address of this machine, or 0.0.0.0 for all of them") from None


Host = Annotated[
    str,
    AfterValidator(_host),
    Field(description=f"The address to listen on. Any but loopback needs `{TOKEN_VARIABLE}`."),
]


def url_of(host: str, port: int) -> str:
    """How a client reaches a server that listens there."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def loopback_url(port: int) -> str:
    return url_of(LOOPBACK, port)


def _server_url(url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/v1")
    if not re.fullmatch(r"(?i)https?://[^\s@/]+(/\S*)?", url):
        raise ValueError("each address must look like http://HOST:PORT, with no user or password")
    return url


ServerUrl = Annotated[str, AfterValidator(_server_url)]


class Section(BaseModel):
    """A part of the config. Unknown keys are refused, since a misspelt one would silently do nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


class BaseEnvConfig(Section):
    """The settings that every environment has. Subclass it to add your own."""

    name: str | None = Field(
        None, pattern=r"^[\w.-]+$", description="Name in metrics and logs. Default: the class's `name`."
    )
    data: str | None = Field(
        None, description="A file, a folder, or a Hugging Face dataset as `owner/name[:config[:split]]`."
    )
    group_size: int = Field(8, ge=2, description="Episodes sampled for each task.")
    temperature: float = Field(0.7, ge=0.01, description="Sampling temperature. Evaluation is greedy.")
    max_tokens: int = Field(256, ge=1, description="Length of a reply, where a call does not give its own.")
    eval_tasks: int = Field(100, ge=0, description="Most held-out tasks in an evaluation.")
    weight: float = Field(1.0, gt=0, description="Share of the tasks when several environments mix.")
    ensure_scores_are_not_same: bool = Field(
        True, description="Leave groups whose rewards are all equal out of training. They are counted."
    )
    max_episodes: int = Field(64, ge=1, description="Episodes in progress at once.")
    worker_timeout: float = Field(3600, gt=0, description="Seconds before an episode counts as an error.")
    max_error_share: float = Field(
        0.5, ge=0, le=1, description="A command stops when more than this share of recent episodes fail."
    )
    tokenizer_name: str | None = Field(None, description="Tokenizer to use. Default: the model's.")
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Passed to the chat template, such as `{enable_thinking: false}`."
    )
    rollout_server_url: str = Field(loopback_url(API_PORT), description="The rollout API, for `serve`.")
    total_steps: int = Field(4, ge=1, description="Groups that `process` writes.")
    data_path_to_save_groups: str | None = Field(
        None, description="JSONL file that `process` writes. Default: `runs/<name>.jsonl`."
    )


def as_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)


def free_keys(config: BaseEnvConfig) -> set[str]:
    """The keys that say where or how fast an environment works, and not what its tasks or rewards are."""
    marked = {key for key, field in type(config).model_fields.items() if FREE in field.metadata}
    paces = {"max_episodes", "worker_timeout", "max_error_share", "weight", "total_steps"}
    return marked | paces | {"rollout_server_url", "data_path_to_save_groups"}


def public_settings(config: BaseEnvConfig) -> dict[str, Any]:
    """What may be written to disk: everything but keys."""
    secret = {key for key, value in config if is_secret(key, value)}
    return without_secrets(config.model_dump(mode="json", exclude=secret | {"rollout_server_url"}))


class APIServerConfig(Section):
    """The OpenAI-compatible server that an environment samples from."""

    base_url: str = Field(
        f"{loopback_url(INFERENCE_PORT)}/v1", description="The server's address. `distaff run` sets it."
    )
    model_name: str | None = Field(None, description="Model to ask for. Default: the first that it lists.")
    api_key: SecretStr | None = Field(None, description="Sent as a bearer token. Never saved or logged.")
    timeout: float = Field(1200, gt=0, description="Seconds to wait for one reply.")
    retokenize: bool = Field(
        False,
        description="Ask for text, and tokenise it here. Training needs this for a server that gives no "
        "token ids. The ids may then differ from the sampled ones, and there is no off-policy correction.",
    )


class TrainerConfig(Section):
    steps: int = Field(100, ge=1, description="Steps in the run. Each takes a batch and publishes weights.")
    groups_per_step: int = Field(8, ge=1, description="Groups in a batch.")
    max_tasks_per_step: int | None = Field(
        None,
        ge=1,
        description="Tasks that a step may try to fill its batch. It then trains on what it found, and "
        "the run ends if that is nothing. Default: 16 times `groups_per_step`.",
    )
    algorithm: Annotated[Algorithm, AnyCase] = Field(
        "grpo",
        description="`grpo`, `rloo`, `dr_grpo`, `gspo` or `cispo`. The last three bring "
        "[defaults of their own](architecture.md#objectives) for the aggregation and the clip.",
    )
    aggregation: Annotated[Aggregation, AnyCase] = Field(
        "token",
        description="The loss is a mean over every `token`; a mean of each `episode`'s mean; or a mean of "
        "each episode's sum over a `constant`.",
    )
    aggregation_constant: float = Field(1024.0, gt=0, description="That constant, such as the longest reply.")
    updates_per_step: int = Field(
        1, ge=1, description="Optimiser updates that a batch is split into. Clipping acts from the second."
    )
    clip_low: float = Field(0.2, ge=0, le=1, description="The ratio is clipped at 1 minus this.")
    clip_high: float = Field(0.2, ge=0, description="The ratio is clipped at 1 plus this.")
    kl_coef: float = Field(0.0, ge=0, description="Weight of the KL to the starting model. 0 loads no copy.")
    kl_estimator: Annotated[Estimator, AnyCase] = Field("k3", description="`k1`, `k2` or `k3`.")
    learning_rate: float = Field(1e-6, ge=0, description="AdamW's learning rate.")
    warmup_steps: int = Field(0, ge=0, description="Steps over which the learning rate rises to its value.")
    lr_decay: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = Field(
        "constant", description="After them it stays `constant`, or falls by a `linear` or `cosine` curve."
    )
    lr_floor: float = Field(
        0.0, ge=0, le=1, description="The share of it that is left when `steps` are done."
    )
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "paged_adamw_8bit"], AnyCase] = Field(
        "adamw",
        description="`adamw`; or with the `[8bit]` extra `adamw_8bit`, or `paged_adamw_8bit`, whose state "
        "moves to the host when the GPU is full.",
    )
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="AdamW's betas.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay, on matrices only.")
    max_grad_norm: float = Field(1.0, gt=0, description="The gradient is scaled down to this norm.")
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens whose activations exist at one time, shared ones counted once. Longer rows go "
        "through in chunks. Default: 2,048 on a CPU and 16,384 on a GPU.",
    )
    prefix_tree: bool = Field(True, description="`false` trains on padded rows: slower, and no different.")
    gradient_checkpointing: bool = Field(
        False, description="Compute each layer again in the backward pass, rather than keep its activations."
    )
    compile: bool | None = Field(
        None,
        description="Compile the layers and the head. Default: on a GPU, for a model with no experts and "
        "no tensor parallelism.",
    )
    ranks: int = Field(
        1,
        ge=1,
        le=1024,
        description="Trainer processes that `distaff run` starts, on GPUs that count up from `device`. They "
        "shard the model with FSDP2. Under `torchrun`, its count holds.",
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        description="Ranks that split each layer, and the tokens between layers. It must divide `ranks`.",
    )
    routing_replay: bool = Field(
        False, description="For a mixture-of-experts model: train on the experts that the sampler chose."
    )
    lora_rank: int = Field(
        0, ge=0, le=512, description="Train a LoRA adapter of this rank. 0 trains all weights."
    )
    lora_alpha: float = Field(32.0, gt=0, description="The adapter's output is scaled by this over its rank.")
    lora_targets: Annotated[list[str], Listed] = Field(
        [],
        description="Linear layers to adapt, such as `[q_proj, v_proj]`. Default: all but head and routers.",
    )
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        description="The gap between sampler and trainer that counts as other weights. Default: four times "
        "the first one measured, kept within 0.001 to 0.02 in fp32, and 0.1 to 0.3 otherwise.",
    )
    device: Device = Field(
        "auto", description="`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."
    )
    dtype: Dtype = Field(
        "auto",
        description="Precision of the arithmetic; `auto` is `bfloat16` on a GPU. Trained weights stay fp32.",
    )
    eval_every: int = Field(20, ge=1, description="Steps between evaluations, besides the first and last.")
    checkpoint_every: int = Field(20, ge=1, description="Steps between checkpoints, besides the last.")
    keep_checkpoints: int = Field(2, ge=1, description="Checkpoints kept on disk.")

    @model_validator(mode="before")
    @classmethod
    def _algorithm_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _ALGORITHM_DEFAULTS.get(str(given.get("algorithm")).lower(), {}) | given

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.ranks % self.tensor_parallel:
            raise ValueError(f"tensor_parallel must divide ranks ({self.ranks})")
        if self.ranks > 1 and self.optimizer != "adamw":
            raise ValueError("an 8-bit optimizer is for one rank. Several ranks shard `adamw` instead")
        if self.tensor_parallel > 1 and (self.lora_rank or not self.prefix_tree):
            raise ValueError(
                "tensor_parallel needs the prefix tree, and no LoRA. `ranks` alone works with both"
            )
        if self.max_tasks_per_step is not None and self.max_tasks_per_step < self.groups_per_step:
            raise ValueError(f"max_tasks_per_step must be at least groups_per_step ({self.groups_per_step})")
        if self.updates_per_step > self.groups_per_step:
            raise ValueError(f"updates_per_step must be at most groups_per_step ({self.groups_per_step})")
        return self

    def gpus(self) -> range:
        """Those of the ranks, on a machine that has any."""
        first = int(self.device.partition(":")[2] or 0)
        return range(first, first + self.ranks * (self.device != "cpu"))


class ServerConfig(Section):
    """One inference server. These are also the flags of `distaff infer`."""

    host: Host = LOOPBACK
    port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description=f"Default: a free one under `distaff run`, else {INFERENCE_PORT}. More servers count up.",
    )
    device: Device = Field(
        "auto", description="`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."
    )
    dtype: Dtype = Field("auto", description="`float32` or `bfloat16`. `auto` is `bfloat16` on a GPU.")
    max_model_len: int | None = Field(None, ge=2, description="Most tokens in a prompt and its reply.")
    max_sequences: int = Field(64, ge=1, description="Sequences decoded together.")
    kv_cache_gib: float | None = Field(
        None,
        gt=0,
        description="Memory for keys and values. Default: 2; on a GPU, a fifth of it, "
        "or what vLLM's share leaves.",
    )
    kv_window: int | None = Field(
        None,
        ge=1,
        le=2**24,
        description="A KV budget: a token attends to this many recent tokens, and to the sinks. The trainer "
        "does the same. For the embedded server only.",
    )
    kv_sinks: int = Field(4, ge=0, le=2**24, description="The first tokens, which a KV budget always keeps.")
    max_body_mib: int = Field(64, ge=1, le=2**16, description="The largest request to the embedded server.")


class InferenceConfig(ServerConfig):
    backend: Annotated[Literal["embedded", "vllm"], AnyCase] = Field(
        "embedded", description="The server to start: `embedded` or `vllm`."
    )
    servers: int = Field(1, ge=1, le=64, description="How many to start.")
    urls: Annotated[list[ServerUrl], Listed] = Field(
        [], description="Servers of either kind that are running already. None is started."
    )
    gpus: Annotated[list[NonNegativeInt], Listed] = Field(
        [],
        description="The servers' GPUs, dealt out in order. By default vLLM counts up from `device`, "
        "and embedded servers share it.",
    )
    tensor_parallel: int = Field(1, ge=1, description="GPUs for each vLLM.")
    memory_share: float | None = Field(
        None, gt=0, le=1, description="vLLM's share of each GPU. Default: 0.9, or 0.3 on the trainer's GPU."
    )
    colocate: bool = Field(
        False, description="The servers sleep during the step, and leave their GPU memory to the trainer."
    )
    transfer: Annotated[Literal["files", "nccl"], AnyCase] = Field(
        "files", description="How full weights travel: `files` in the run directory, or `nccl` between GPUs."
    )
    vllm_python: str | None = Field(
        None,
        description="The Python that has vLLM. Default: this one if it has, else that of the `vllm` command, "
        "else `.venv-vllm/bin/python`.",
    )
    vllm_args: Annotated[list[Annotated[str, BeforeValidator(_argument)]], Words] = Field(
        [], description="More flags for vLLM. They come last, and so win."
    )

    @field_validator("urls")
    @classmethod
    def _addresses(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if urls.count(url) > 1:
                raise ValueError(f"{url} is listed twice")
        return urls

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        needed = self.servers * self.tensor_parallel
        if self.urls and self.servers not in (1, len(self.urls)):
            raise ValueError("give `servers` to start, or the `urls` of running ones, but not both")
        if self.gpus and len(self.gpus) != needed:
            raise ValueError(f"gpus must list {needed}: `servers` times `tensor_parallel`")
        if self.port and self.port + self.servers > 65536:
            raise ValueError(f"{self.servers} servers do not fit from port {self.port} up")
        if self.transfer == "nccl" and self.colocate:
            raise ValueError("NCCL cannot send within one GPU. With `colocate`, use `transfer: files`")
        if self.backend == "vllm" and self.kv_window:
            raise ValueError("vLLM has no KV budget. Leave kv_window out, or use `backend: embedded`")
        if self.backend == "vllm" and self.host != LOOPBACK:
            raise ValueError(f"leave host out: {_NOT_VLLM_ARGS['--host']}")
        if self.backend != "vllm" and not self.urls:
            for key in ("tensor_parallel", "memory_share", "transfer", "vllm_args"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} needs `backend: vllm`")
        for flag in (argument.partition("=")[0].replace("_", "-") for argument in self.vllm_args):
            if flag in _NOT_VLLM_ARGS:
                raise ValueError(f"vllm_args must not hold {flag}: {_NOT_VLLM_ARGS[flag]}")
        return self

    def gpus_of(self, server: int) -> list[int]:
        first, each = int(self.device.partition(":")[2] or 0), self.tensor_parallel
        return (self.gpus or list(range(first, first + self.servers * each)))[server * each :][:each]


class ApiConfig(Section):
    """All but `url` are also the flags of `distaff api`."""

    host: Host = LOOPBACK
    port: int | None = Field(
        None, ge=1, le=65535, description=f"Default: a free one under `distaff run`, else {API_PORT}."
    )
    url: ServerUrl | None = Field(
        None, description="Where processes that are started by hand find it, if that is another machine."
    )
    keep_steps: int | None = Field(
        None,
        ge=0,
        description="Delete the tokens of groups that are this many steps older than the last checkpoint, "
        "unless a kept checkpoint needs them. Their states and rewards stay. Default: keep all.",
    )
    max_queued: int = Field(10_000, ge=1, le=10**7, description="Groups that may wait for the trainer.")
    max_body_mib: int = Field(256, ge=1, le=900, description="The largest request, once decompressed.")


class WandbConfig(Section):
    project: str | None = Field(None, description="Set it to send the metrics to this wandb project too.")
    name: str | None = Field(None, description="The wandb run's name. Default: the run directory's.")
    table_every: int = Field(10, ge=0, description="Steps between tables of rollouts. 0 sends no text.")


class RunConfig(Section):
    """One file describes the whole run, and each process reads its own part."""

    format: int = Field(
        CONFIG_FORMAT, ge=1, description="The version of this layout. A saved config states it."
    )
    model: str | None = Field(None, description="A Hugging Face model's name, or a folder that holds one.")
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="Fixes the order of tasks and the draws of sampling. Rounding can still part two runs.",
    )
    max_staleness: int = Field(
        0, ge=0, description="Weight versions that a token may lag behind the trainer. 0 is on-policy."
    )
    partial_rollouts: bool = Field(
        True, description="A swap cuts replies, which go on under the new weights. `false` waits for them."
    )
    wait_timeout: float = Field(600, gt=0, description="Seconds to wait for another process to answer.")
    max_restarts: int = Field(3, ge=0, description="Times that `distaff run` starts each dead process again.")
    stop_timeout: float = Field(
        300, ge=0, description="Seconds that a stopped run gives the trainer to end its step and save."
    )
    env: list[dict[str, Any]] = Field(
        [],
        description="An environment's settings, or a list of them. `type` picks the class: a shipped name "
        "such as `memagent`, a `.py` file or a module, with `:Class` after it if it holds several.",
    )
    trainer: TrainerConfig = TrainerConfig()
    inference: InferenceConfig = InferenceConfig()
    api: ApiConfig = ApiConfig()
    wandb: WandbConfig = WandbConfig()
    openai: dict[str, Any] = Field({}, description="How environments reach the server: see the last table.")

    @field_validator("env", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.inference.colocate and self.max_staleness:
            raise ValueError(
                "with inference.colocate nothing is sampled during the step: set max_staleness to 0"
            )
        if self.inference.transfer == "nccl" and self.trainer.lora_rank:
            raise ValueError("a LoRA adapter travels as a file: leave inference.transfer out")
        own = self.inference
        if own.kv_window and not self.trainer.prefix_tree:
            raise ValueError("inference.kv_window needs trainer.prefix_tree")
        if own.transfer == "nccl" and not own.urls and any(map(self.shares_a_gpu, range(own.servers))):
            raise ValueError("NCCL cannot send within one GPU. Leave the trainer's out of inference.gpus")
        return self

    def shares_a_gpu(self, server: int) -> bool:
        return bool(set(self.trainer.gpus()) & set(self.inference.gpus_of(server)))

    def required_model(self) -> str:
        if not self.model:
            raise DistaffError("the config names no model. Add `model: NAME`, or --set model=NAME")
        return self.model

    @property
    def api_url(self) -> str:
        return self.api.url or url_of(self.api.host, self.api.port or API_PORT)

    @property
    def inference_urls(self) -> list[str]:
        own, first = self.inference, self.inference.port or INFERENCE_PORT
        return own.urls or [url_of(own.host, first + index) for index in range(own.servers)]
