"""The `env` and `openai` sections: settings of every environment, and of the server that it samples from."""

import re
from typing import Any

from pydantic import Field, SecretStr

from envlib.config.fields import API_PORT, INFERENCE_PORT, MUTABLE_ON_RESUME, USER_CODE, Section, loopback_url
from envlib.runtime.redaction import is_secret, without_secrets


class Shaping(Section):
    """The `env.shaping` section: changes to the rewards that need no change to the environment's code."""

    weights: dict[str, float] = Field(
        {}, description="The weight of each of an episode's reward `parts`, by name. Default: 1."
    )
    length_penalty: float = Field(
        0.0, ge=0, description="In training, this is subtracted from the reward for each trained token."
    )
    mask_truncated: bool = Field(
        False,
        description="Give truncated episodes an advantage of 0. Their rewards still count in the baseline.",
    )


class BaseEnvConfig(Section):
    """The settings that every environment has.

    To add your own, subclass this with more pydantic fields and set the subclass as the environment's
    `env_config_cls`. Each field becomes an `env.KEY` config key and an `--env.KEY` flag.
    """

    name: str | None = Field(
        None, pattern=r"^[\w.-]+$", description="The name in metrics and logs. Default: the class's `name`."
    )
    data: str | None = Field(
        None, description="A file, a folder, or a Hugging Face dataset as `owner/name[:config[:split]]`."
    )
    group_size: int = Field(8, ge=2, description="The number of episodes sampled for each task.")
    temperature: float = Field(0.7, ge=0.01, description="The sampling temperature in training.")
    max_tokens: int = Field(
        256, ge=1, description="The token limit of a completion, unless the call sets its own."
    )
    eval_tasks: int = Field(100, ge=0, description="The maximum number of held-out tasks to evaluate.")
    eval_samples: int = Field(
        1,
        ge=1,
        le=4096,
        description="The number of samples for each held-out task. Above 1, pass@k is logged.",
    )
    eval_temperature: float = Field(0.0, ge=0, description="The temperature in evaluation. 0 is greedy.")
    eval_top_p: float = Field(1.0, gt=0, le=1, description="The top-p in evaluation.")
    pass_reward: float = Field(1.0, description="For pass@k, a sample passes with at least this reward.")
    shaping: Shaping = Shaping()
    weight: float = Field(1.0, gt=0, description="This environment's relative share of tasks in a mix.")
    ensure_scores_are_not_same: bool = Field(
        True, description="Count groups whose rewards are all equal, but do not train on them."
    )
    skip_epochs: int = Field(
        0,
        ge=0,
        le=1000,
        description="A task whose rewards were all equal is [skipped](rewards.md#skipping-tasks) for this "
        "many epochs, and then tried again.",
    )
    max_episodes: int = Field(64, ge=1, description="The maximum number of concurrent episodes.")
    worker_timeout: float = Field(3600, gt=0, description="Seconds before an unfinished episode is an error.")
    max_error_share: float = Field(
        0.5, ge=0, le=1, description="A command stops when more than this fraction of recent episodes fail."
    )
    tokenizer_name: str | None = Field(None, description="The tokenizer to use. Default: the model's.")
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Arguments for the chat template, such as `{enable_thinking: false}`."
    )
    rollout_server_url: str = Field(loopback_url(API_PORT), description="The rollout API's URL, for `serve`.")
    total_steps: int = Field(4, ge=1, description="The number of groups that `process` writes.")
    data_path_to_save_groups: str | None = Field(
        None, description="The JSONL file that `process` writes. Default: `runs/<name>.jsonl`."
    )


def as_name(text: str) -> str:
    """Turn `text` into a valid environment name by replacing unsupported characters with `_`."""
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)


def mutable_keys(config: BaseEnvConfig) -> set[str]:
    """Return the keys that may change when a run is resumed.

    These keys control where or how fast an environment runs. They do not affect its tasks or rewards.
    """
    marked = {key for key, field in type(config).model_fields.items() if MUTABLE_ON_RESUME in field.metadata}
    scheduling = {"max_episodes", "worker_timeout", "max_error_share", "weight", "total_steps", "skip_epochs"}
    return marked | scheduling | {"rollout_server_url", "data_path_to_save_groups"}


def code_keys(cls: type[BaseEnvConfig]) -> list[str]:
    """Return the keys that name the user's code."""
    return [key for key, field in cls.model_fields.items() if USER_CODE in field.metadata]


def public_settings(config: BaseEnvConfig) -> dict[str, Any]:
    """Return the settings that may be written to disk, leaving out API keys and other secrets."""
    secrets = {key for key, value in config if is_secret(key, value)}
    return without_secrets(config.model_dump(mode="json", exclude=secrets | {"rollout_server_url"}))


class APIServerConfig(Section):
    """The OpenAI-compatible server that an environment samples from."""

    base_url: str = Field(
        f"{loopback_url(INFERENCE_PORT)}/v1", description="The server's URL. `distaff run` sets this key."
    )
    model_name: str | None = Field(
        None, description="The model to request. Default: the first model that the server lists."
    )
    api_key: SecretStr | None = Field(None, description="A bearer token. It is never saved or logged.")
    timeout: float = Field(1200, gt=0, description="Seconds to wait for one response.")
    retokenize: bool = Field(
        False,
        description="Request text and tokenize it locally. Training needs this if the server returns no "
        "token ids. The ids may then differ from the sampled ones, and there is no off-policy correction.",
    )
