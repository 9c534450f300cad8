"""`env.type: dataset`: prompts from a file or a Hugging Face dataset, with TRL's reward functions."""

import asyncio
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from environments.ready_made.extras import require
from environments.ready_made.rewards import SHIPPED, add_golds, final_answer, shipped_reward
from environments.ready_made.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, Row, read_records, row_of
from environments.ready_made.splits import split_tasks
from environments.ready_made.trl_functions import RewardFunction, TrainerState
from envlib import (
    MUTABLE_ON_RESUME,
    USER_CODE,
    BaseEnv,
    BaseEnvConfig,
    Completion,
    DistaffError,
    Episode,
    Policy,
    Split,
    current_ticket,
    encode,
    parse_reply,
)

_OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class DatasetConfig(BaseEnvConfig):
    reward: Annotated[list[str], _OneOrMany, USER_CODE] = Field(
        [],
        description="One or several of `FILE.py:name`, `module:name`, `exact_match`, `multiple_choice` and "
        "`math_verify`. Their sum is the reward, and `env.shaping.weights` weights them by name.",
    )
    reward_timeout: Annotated[float | None, MUTABLE_ON_RESUME] = Field(
        None, gt=0, description="Run each reward function in a worker process, for at most this many seconds."
    )
    eval_data: str | None = Field(None, description="The held-out rows, in place of a share of `env.data`.")
    held_out: float = Field(0.2, ge=0, le=1, description="The share of prompts that is held out.")
    prompt_column: str | None = Field(None, description="Default: `prompt`, `question` or `problem`.")
    answer_column: str | None = Field(
        None, description="For the shipped rewards. Default: `answer`, `solution` or `ground_truth`."
    )
    system_prompt: str | None = Field(None, description="The system message of each chat that has none.")
    text_prompts: Literal["auto", "chat", "raw"] = Field(
        "auto",
        description="`chat` sends a prompt that is a text as a user message, and `raw` continues it as TRL "
        "does. `auto` is `chat` if the model has a chat template.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.data:
            raise ValueError("env.data must name a file, a folder or a Hugging Face dataset of prompts")
        if not self.reward or any(":" not in spec and spec not in SHIPPED for spec in self.reward):
            raise ValueError(f"env.reward must be FILE.py:name, module:name or one of: {', '.join(SHIPPED)}")
        names = Counter(spec.rpartition(":")[2] for spec in self.reward)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"env.reward has two functions called {repeated[0]}. Rename one")
        if unknown := sorted(self.shaping.weights.keys() - names.keys()):
            raise ValueError(f"env.shaping.weights names {unknown[0]}, which is none of: {', '.join(names)}")
        if self.answer_column and set(self.reward).isdisjoint(SHIPPED):
            raise ValueError("env.answer_column is for the shipped rewards. A function names its own columns")
        if "math_verify" in self.reward:
            require("math_verify", "math")
        return self


class DatasetEnv(BaseEnv):
    """Answer each prompt of a dataset once. The reward is the sum of the functions in `env.reward`."""

    name = "dataset"
    env_config_cls = DatasetConfig
    config: DatasetConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        modules: dict[str, Any] = {}
        self.functions = [RewardFunction(spec, modules) for spec in self.config.reward if spec not in SHIPPED]
        self.shipped = [spec for spec in self.config.reward if spec in SHIPPED]

    # Data.

    async def setup(self) -> None:
        config = self.config
        self.rows = self._read(str(config.data))
        held_out = self._read(config.eval_data) if config.eval_data else None
        self.splits = split_tasks(self.rows, held_out, config.held_out, Row.text)

    def _read(self, source: str) -> list[Row]:
        config = self.config
        prompt_columns = (config.prompt_column,) if config.prompt_column else PROMPT_COLUMNS
        answer_columns = (config.answer_column,) if config.answer_column else ANSWER_COLUMNS
        parameters = [name for function in self.functions for name in function.parameters]
        records = read_records(source, prompt_columns, [*answer_columns, *parameters])
        rows = [row_of(record, index, prompt_columns) for index, record in enumerate(records)]
        # As in a Hugging Face dataset, a row has `None` in a column that only other rows have.
        absent = dict.fromkeys(name for row in rows for name in row.columns)
        for row, record in zip(rows, records, strict=True):
            row.columns = absent | row.columns
            for name in self.shipped:
                add_golds(row, record, name, answer_columns)
        for function in self.functions:
            function.check_columns(absent, source)
        return rows

    def tasks(self, split: Split) -> list[Row]:
        return self.splits[split]

    def all_tasks(self) -> list[Row]:
        return self.splits["eval"] if self.config.eval_data else self.rows

    # Rollout.

    async def preflight(self) -> None:
        if self.config.system_prompt and any(map(self._is_raw, self.rows)):
            raise DistaffError("env.system_prompt needs a chat, but the prompts are continued as raw text")

    def _is_raw(self, row: Row) -> bool:
        if not isinstance(row.prompt, str) or self.config.text_prompts == "chat":
            return False
        has_no_template = self.episode_runner.has_tokenizer and not self.tokenizer.chat_template
        return self.config.text_prompts == "raw" or has_no_template

    async def rollout(self, task: Row, policy: Policy) -> Episode:
        if self._is_raw(task):
            completion = await policy.complete(str(task.prompt))
        else:
            chat = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
            if self.config.system_prompt and chat[0]["role"] != "system":
                chat = [{"role": "system", "content": self.config.system_prompt}, *chat]
            prefill = str(chat[-1]["content"]) if chat[-1]["role"] == "assistant" else ""
            completion = await policy.chat(chat[:-1] if prefill else chat, prefill=prefill)
        answer = final_answer(completion.answer) if self.shipped else None
        return Episode(output=completion.text, answer=answer, state=completion)

    # Reward.

    async def score_group(self, task: Row, episodes: list[Episode]) -> list[Episode]:
        completions: list[Completion] = [episode.state for episode in episodes]
        texts, ids = [entry.text for entry in completions], [entry.token_ids for entry in completions]
        return await self._score(task, texts, ids, [entry.answer for entry in completions])

    async def grade(self, task: Row, output: str) -> Episode:
        ids = encode(self.tokenizer, output) if self.config.tokenizer_name else None
        return (await self._score(task, [output], [ids], [parse_reply(output).answer.strip()]))[0]

    async def _score(self, row: Row, texts: list[str], ids: list[Any], answers: list[str]) -> list[Episode]:
        is_chat, timeout = not isinstance(row.prompt, str), self.config.reward_timeout
        values: dict[str, Any] = {name: [value] * len(texts) for name, value in row.columns.items()}
        values = {name: value for name, value in values.items() if name not in ("prompt", "completion")} | {
            "prompts": [row.prompt] * len(texts),
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            "completion_ids": ids,
            "trainer_state": TrainerState(global_step=current_ticket.get().version or 0),
        }
        by_name: dict[str, list[Any]] = {}
        metrics: dict[str, float] = {}
        for function in self.functions:
            by_name[function.name], logged = await function.score(values, timeout)
            metrics |= logged
        for name in self.shipped:
            graded = (shipped_reward(name, answer, row, timeout) for answer in answers)
            by_name[name] = await asyncio.gather(*graded, return_exceptions=True)
        each = zip(*by_name.values(), strict=True)
        return [self._episode(dict(zip(by_name, results, strict=True)), metrics) for results in each]

    def _episode(self, results: dict[str, Any], metrics: dict[str, float]) -> Episode:
        """Combine the functions' results for one completion. `None` means that a function does not apply."""
        for result in results.values():
            if isinstance(result, BaseException):
                return Episode(error=f"{type(result).__name__}: {result}")
        parts = {name: result for name, result in results.items() if result is not None}
        if not parts:
            return Episode(error="NoReward: every reward function returned None")
        return Episode(parts=dict.fromkeys(self.config.shaping.weights, 0.0) | parts, metrics=metrics)


if __name__ == "__main__":
    DatasetEnv.cli()
