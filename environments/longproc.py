"""LongProc (Ye et al., arXiv 2501.05414): follow a long procedure step by step, without an error."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from environments.common.demonstrations import DEMONSTRATE, Chat, answered
from environments.longproc_tasks import pseudo_to_code
from environments.longproc_tasks.generated import Generated
from environments.longproc_tasks.problem import Grade, Problem, tag_body
from environments.longproc_tasks.sets import COMPLETION_TOKENS, SETS, TASKS, read_set
from envlib import AnyCase, BaseEnv, BaseEnvConfig, Episode, Policy, Split, hold_out, run_cli

GENERATED = ("path_traversal", "countdown")
GENERATED_FOR_TRAINING = 100_000


class LongProcConfig(BaseEnvConfig):
    """The settings of the `longproc` environment."""

    task: Annotated[str, AnyCase] = Field(
        "path_traversal",
        description="A set in `data`, such as `countdown_0.5k`. `countdown` or `path_traversal` with no "
        "length is generated. `max_tokens` defaults to 1,024, 3,072 or 9,216 by the length, else to 1,024.",
    )
    held_out: float = Field(0.2, ge=0, le=1, description="Share of the problems kept for evaluation.")
    format_bonus: float = Field(0.1, ge=0, lt=1, description="Training bonus for a well-formed answer.")
    run_code: bool = Field(False, description="Let `pseudo_to_code` run the programs that a model writes.")
    answer_only: bool = Field(
        False, description="Prefill the answer's opening tag and stop at its closing tag, for small models."
    )
    path_steps: int = Field(3, ge=1, le=10_000, description="Steps in a generated route.")
    path_extra_links: int = Field(2, ge=0, le=10_000, description="Links that are not on that route.")
    countdown_numbers: int = Field(3, ge=2, le=100, description="Numbers in a generated countdown.")
    countdown_largest: int = Field(9, ge=2, le=1_000_000, description="Upper bound on those numbers.")

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.data and self.task not in SETS:
            raise ValueError(f"with env.data, env.task must be one of: {', '.join(SETS)}")
        if not self.data and self.task not in GENERATED:
            raise ValueError(
                f"env.task '{self.task}' is not generated: only {' and '.join(GENERATED)} are. For a set "
                "such as countdown_0.5k, give env.data your copy of LongProc's data folder"
            )
        if self.kind == "pseudo_to_code" and not self.run_code:
            raise ValueError(
                f"{self.task} compiles and runs what a model writes, in a sandbox that does not protect "
                "your files. To allow that, set env.run_code to true"
            )
        if self.answer_only and not hasattr(TASKS[self.kind], "TAG"):
            raise ValueError(f"env.answer_only needs an answer in tags, which {self.task} does not have")
        if "max_tokens" not in self.model_fields_set:
            self.max_tokens = COMPLETION_TOKENS.get(self.task.rpartition("_")[2], 1024)
        return self

    @property
    def kind(self) -> str:
        """The task's name without its length, such as `countdown` for `countdown_0.5k`."""
        return self.task.rpartition("_")[0] if self.data else self.task


class LongProc(BaseEnv):
    """Six procedures with long outputs. With no `--env.data`, the problems are generated."""

    name = "longproc"
    env_config_cls = LongProcConfig
    config: LongProcConfig

    # Data.

    async def setup(self) -> None:
        config = self.config
        self.graders = ThreadPoolExecutor(os.cpu_count())
        self.training: Sequence[Problem]
        self.held_out: Sequence[Problem]
        if config.data:
            problems = read_set(config.data, config.task)
            self.training, self.held_out = hold_out(problems, config.held_out, lambda task: task.split_key)
        else:
            module = TASKS[config.task]
            if config.task == "countdown":
                sizes = {"count": config.countdown_numbers, "largest": config.countdown_largest}
            else:
                sizes = {"steps": config.path_steps, "extra_links": config.path_extra_links}
            generate = partial(module.generate, **sizes)
            make_split = partial(Generated, generate, module.SHORT_PROMPT, share=config.held_out)
            self.training = make_split(count=GENERATED_FOR_TRAINING, held_out=False)
            self.held_out = make_split(count=config.eval_tasks, held_out=True)
        if config.kind == "pseudo_to_code":
            pseudo_to_code.check_compiler()

    def tasks(self, split: Split) -> Sequence[Problem]:
        return self.training if split == "train" else self.held_out

    def all_tasks(self) -> Sequence[Problem]:
        return super().all_tasks() if self.config.data else self.held_out

    # Rollout.

    async def rollout(self, task: Problem, policy: Policy) -> Episode:
        prompt = task.read_prompt()
        if self.config.answer_only:
            tag = TASKS[self.config.kind].TAG
            completion = await policy.chat(prompt, prefill=f"<{tag}>\n", stop=f"</{tag}>")
            # The completion's text leaves out the closing tag, so the token ids tell whether it was written.
            closed = f"</{tag}>" in self.tokenizer.decode(completion.token_ids)
            output = f"<{tag}>\n{completion.text}" + f"</{tag}>" * closed
        else:
            completion = await policy.chat(prompt)
            output = completion.text
        grade = await self._grade(task, output)
        bonus = self.config.format_bonus if policy.training and grade.well_formed else 0.0
        truncated = completion.finish_reason == "length"
        metrics = grade.metrics | {"well_formed": float(grade.well_formed), "truncated": float(truncated)}
        return Episode(reward=grade.reward + bonus, metrics=metrics, output=output)

    # Reward.

    async def grade(self, task: Problem, output: str) -> Episode:
        grade = await self._grade(task, output)
        return Episode(reward=grade.reward, metrics=grade.metrics)

    async def _grade(self, task: Problem, output: str) -> Grade:
        return await asyncio.get_running_loop().run_in_executor(self.graders, task.grade, output)

    # Demonstrations.

    async def demonstration(self, task: Problem) -> list[Chat]:
        reply = task.reference
        if self.config.answer_only:
            tag = TASKS[self.config.kind].TAG
            reply = f"<{tag}>\n{tag_body(reply, tag)}\n</{tag}>"
        return [answered(task.read_prompt(), reply)]

    @classmethod
    def cli(cls) -> None:
        run_cli(cls, demonstrate=DEMONSTRATE)


if __name__ == "__main__":
    LongProc.cli()
