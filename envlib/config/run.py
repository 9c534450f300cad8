"""The top-level config of a run, and the validation rules that span its sections."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from envlib.config.fields import API_PORT, INFERENCE_PORT, Section, url_of
from envlib.config.servers import ApiConfig, InferenceConfig
from envlib.config.teacher import TeacherConfig
from envlib.config.trainer import TrainerConfig
from envlib.runtime.errors import DistaffError
from envlib.types.split_rule import SplitRule

CONFIG_FORMAT = 2
"""Format 2 has the keys of format 1. It differs in how `hold_out` splits the tasks."""


class WandbConfig(Section):
    """The `wandb` section: optional logging to Weights & Biases."""

    project: str | None = Field(None, description="If set, metrics also go to this wandb project.")
    name: str | None = Field(None, description="The wandb run name. Default: the run directory's name.")
    table_every: int = Field(10, ge=0, description="Steps between rollout tables. 0 uploads no text.")


class RunConfig(Section):
    """The config of a whole run. Every process receives all of it and reads the sections that it needs."""

    format: int = Field(
        CONFIG_FORMAT,
        ge=1,
        description="The version of the config format. A saved config records it. Format 1 keeps the "
        "held-out split of the first release.",
    )
    model: str | None = Field(None, description="A Hugging Face model name, or a local model folder.")
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="The seed for task order and sampling. Two runs with the same seed can still diverge, "
        "because of floating-point rounding.",
    )
    max_staleness: int = Field(
        0, ge=0, description="How many weight versions a sampled token may lag the trainer. 0 is on-policy."
    )
    partial_rollouts: bool = Field(
        True,
        description="A weight update aborts completions in progress, which then continue under the new "
        "weights. With `false`, the update waits for them to finish.",
    )
    wait_timeout: float = Field(600, gt=0, description="Seconds to wait for another process to respond.")
    stall_timeout: float = Field(
        1800,
        ge=1,
        description="Seconds that a process may go [without progress](running.md#stalls) before it is "
        "restarted. Raise it before you pause a process in a debugger.",
    )
    max_restarts: int = Field(3, ge=0, description="How many times `distaff run` restarts each process.")
    stop_timeout: float = Field(
        300, ge=0, description="Seconds that the trainer gets to finish its step and save when a run stops."
    )
    env: list[dict[str, Any]] = Field(
        [],
        description="One environment's settings, or a list of them. `type` selects the class: a shipped name "
        "such as `memagent`, a `.py` file or a module. Append `:Class` if it defines several environments.",
    )
    trainer: TrainerConfig = TrainerConfig()
    teacher: TeacherConfig = TeacherConfig()
    inference: InferenceConfig = InferenceConfig()
    api: ApiConfig = ApiConfig()
    wandb: WandbConfig = WandbConfig()
    openai: dict[str, Any] = Field({}, description="The environments' client settings. See the last table.")

    @field_validator("env", mode="before")
    @classmethod
    def _wrap_single_env(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        inference = self.inference
        if inference.colocate and self.max_staleness:
            raise ValueError("inference.colocate pauses sampling during the step, so set max_staleness to 0")
        if inference.transfer == "nccl" and self.trainer.lora_rank:
            raise ValueError("a LoRA adapter is always sent as a file. Remove inference.transfer")
        if inference.kv_window and not self.trainer.prefix_tree:
            raise ValueError("inference.kv_window needs trainer.prefix_tree")
        if not self.teacher.coef and not self.trainer.loss:
            raise ValueError("with teacher.coef at 0, only a trainer.loss of your own could use the teacher")
        if self.teacher.enabled and any(str(env.get("skip_epochs", 0)) != "0" for env in self.env):
            raise ValueError("with a teacher every task has a signal, so env.skip_epochs would skip none")
        if self.trainer.eval_staleness and not self.max_staleness:
            raise ValueError("trainer.eval_staleness needs an asynchronous run. Set max_staleness above 0")
        starts_nccl_servers = inference.transfer == "nccl" and not inference.urls
        if starts_nccl_servers and any(map(self.shares_a_gpu, range(inference.servers))):
            raise ValueError("NCCL cannot send within one GPU. Remove the trainer's GPUs from inference.gpus")
        return self

    def public_values(self) -> dict[str, Any]:
        """Return the settings that may be saved or logged. This leaves out `env` and `openai`."""
        return self.model_dump(mode="json", exclude={"env": True, "openai": True, "teacher": {"api_key"}})

    def shares_a_gpu(self, server: int) -> bool:
        """Return whether the inference server with this index uses any of the trainer's GPUs."""
        return bool(set(self.trainer.gpus()) & set(self.inference.gpus_of(server)))

    def required_model(self) -> str:
        """Return the model's name, or raise an error if the config has none."""
        if not self.model:
            raise DistaffError("the config names no model. Add `model: NAME`, or --set model=NAME")
        return self.model

    @property
    def split_rule(self) -> SplitRule | None:
        """The rule of the held-out split, if the config states its format, as a run's saved one does."""
        if "format" not in self.model_fields_set:
            return None
        return "ranked" if self.format == 1 else "threshold"

    @property
    def api_url(self) -> str:
        return self.api.url or url_of(self.api.host, self.api.port or API_PORT)

    @property
    def inference_urls(self) -> list[str]:
        host, port = self.inference.host, self.inference.port or INFERENCE_PORT
        return self.inference.urls or [url_of(host, port + index) for index in range(self.inference.servers)]
