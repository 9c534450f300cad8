"""`env.type: reasoning_gym`: generated problems from reasoning-gym, alone or mixed, with a curriculum."""

import logging
import random
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from environments.ready_made.curriculum import Curriculum
from environments.ready_made.extras import require
from environments.ready_made.generators import Generator, Problem, gym
from envlib import (
    MUTABLE_ON_RESUME,
    BaseEnv,
    BaseEnvConfig,
    DistaffError,
    Episode,
    Policy,
    Split,
    current_ticket,
    run_in_process,
)

log = logging.getLogger("distaff")

OPEN, CLOSE = "<answer>", "</answer>"


def _as_mix(value: Any) -> Any:
    """Bring a name, a list of names, or a map of weights or options into the last of these forms."""
    value = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {"weight": value.count(name)} for name in value}
    if isinstance(value, dict):
        return {k: v if isinstance(v, dict) else {"weight": 1 if v is None else v} for k, v in value.items()}
    return value


class ReasoningGymConfig(BaseEnvConfig):
    task: Annotated[dict[str, dict[str, Any]], BeforeValidator(_as_mix)] = Field(
        min_length=1,
        description="A generator's name, a list of names, or a map from each name to its weight or to a map "
        "of its `weight` and options.",
    )
    options: dict[str, Any] = Field({}, description="Options for every generator, such as `{max_terms: 3}`.")
    size: int = Field(100_000, ge=1, le=10**7, description="The number of training tasks in an epoch.")
    held_out: float = Field(0.2, ge=0.05, le=0.95, description="The share of questions that is held out.")
    level: int | None = Field(None, ge=0, description="A level of the generators' curricula, from 0.")
    curriculum: bool = Field(False, description="Start at `env.level`, and rise as the model succeeds.")
    max_level: int | None = Field(None, ge=0, description="The curriculum's last level. Default: the top.")
    level_up_reward: float = Field(0.7, description="The mean reward at which a generator's level rises.")
    level_up_groups: int = Field(16, ge=1, description="The number of recent groups in that mean.")
    system_prompt: str = Field(
        "default", description="The name of one of the library's system prompts, or a text. It may be empty."
    )
    direct: bool = Field(False, description="Prefill `<answer>` and stop at `</answer>`, with no reasoning.")
    partial_credit: bool = Field(True, description="If false, every score below 1 becomes 0.")
    reward_timeout: Annotated[float, MUTABLE_ON_RESUME] = Field(
        60, gt=0, description="Seconds before a grader that has not finished is an error."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        require("reasoning_gym", "reasoning-gym")
        if self.data:
            raise ValueError("env.data has no effect, because the generators make the problems")
        for name, options in self.task.items():
            if not isinstance(weight := options.get("weight", 1), int | float) or not 0 < weight < 1e30:
                raise ValueError(f"env.task: the weight of {name} must be a number above 0")
        for key in ("max_level", "level_up_reward", "level_up_groups"):
            if not self.curriculum and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"env.{key} needs `env.curriculum: true`")
        if self.max_level is not None and self.max_level < (self.level or 0):
            raise ValueError("env.max_level is below env.level")
        return self


class _TrainingProblems(Sequence[Problem]):
    """Generates each problem when it is drawn, at its generator's current level."""

    def __init__(self, env: "ReasoningGym") -> None:
        self._env = env

    def __len__(self) -> int:
        return self._env.config.size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return self._env.draw(chosen) if isinstance(chosen, int) else list(map(self._env.draw, chosen))


class ReasoningGym(BaseEnv):
    """Solve a generated problem. The reward is reasoning-gym's own score of the text in `<answer>` tags."""

    name = "reasoning_gym"
    env_config_cls = ReasoningGymConfig
    config: ReasoningGymConfig

    # Data.

    async def setup(self) -> None:
        config = self.config
        self.weights = {name: options.get("weight", 1) for name, options in config.task.items()}
        self.generators: dict[str, Generator] = {}
        self.levels: dict[str, range] = {}
        for name, own in config.task.items():
            options = config.options | {key: value for key, value in own.items() if key != "weight"}
            generator = self.generators[name] = Generator(name, options, config.held_out)
            if config.curriculum or config.level is not None:
                first, count = config.level or 0, generator.level_count()
                if first >= count:
                    raise DistaffError(f"env.level is {first}, but the last level of {name} is {count - 1}")
                last = min(count - 1, count if config.max_level is None else config.max_level)
                self.levels[name] = range(first, (last if config.curriculum else first) + 1)
            self._problem(name, self.levels[name][0] if self.levels else None, 0)

    def tasks(self, split: Split) -> Sequence[Problem]:
        return _TrainingProblems(self) if split == "train" else self._held_out()

    @cached_property
    def curriculum(self) -> Curriculum:
        config = self.config
        return Curriculum(self.levels, config.level_up_groups, config.level_up_reward, self.state_file)

    def draw(self, index: int) -> Problem:
        """Return the training problem with an index."""
        (name,) = random.Random(index).choices(list(self.weights), list(self.weights.values()))
        return self._problem(name, self.curriculum.level(name) if self.levels else None, index)

    def _problem(self, name: str, level: int | None, index: int) -> Problem:
        if (problem := self.generators[name].problem("train", level, str(index))) is None:
            raise DistaffError(f"every question of {name} is held out. Widen its options")
        return problem

    def _held_out(self) -> list[Problem]:
        """Return distinct problems in proportion to the weights, and evenly over all of the levels.

        They do not follow the curriculum, so every evaluation of a run has the same problems.
        """
        streams, shares = {}, {}
        for name, generator in self.generators.items():
            levels: Sequence[int | None] = self.levels.get(name, [None])
            for level in levels:
                streams[name, level] = generator.problems("eval", level, str(level))
                shares[name, level] = self.weights[name] / len(levels)
        counts = dict.fromkeys(streams, 0)
        problems: dict[str, Problem] = {}
        while streams and len(problems) < self.config.eval_tasks:
            key = min(streams, key=lambda key: (counts[key] + 0.5) / shares[key])
            counts[key] += 1
            unused = (problem for problem in streams[key] if problem.entry["question"] not in problems)
            if problem := next(unused, None):
                problems[problem.entry["question"]] = problem
            else:
                del streams[key]
        if len(problems) < self.config.eval_tasks:
            log.warning("the generators have only %d distinct held-out questions", len(problems))
        return list(problems.values())

    def all_tasks(self) -> Sequence[Problem]:
        return self.cached_tasks("eval")

    # Rollout.

    async def rollout(self, task: Problem, policy: Policy) -> Episode:
        config = self.config
        system = gym(".utils").SYSTEM_PROMPTS.get(config.system_prompt, config.system_prompt)
        chat = [{"role": "system", "content": system}] if system else []
        chat.append({"role": "user", "content": task.entry["question"]})
        if not config.direct:
            return await self.grade(task, (await policy.chat(chat)).answer)
        completion = await policy.chat(chat, prefill=OPEN, stop=CLOSE)
        return await self.grade(task, OPEN + completion.text + CLOSE * (completion.finish_reason == "stop"))

    # Reward.

    async def grade(self, task: Problem, output: str) -> Episode:
        # Some graders pass the answer to sympy or to `eval`, where it can take forever.
        answer, grader = gym(".utils").extract_answer(output), self.generators[task.generator].grader(task)
        score = await run_in_process(grader, answer, timeout=self.config.reward_timeout)
        reward = score if self.config.partial_credit else float(score >= 1)
        metrics: dict[str, Any] = {"correct": score >= 1, "answered": answer is not None}
        metrics |= {f"reward/{task.generator}": reward} if len(self.generators) > 1 else {}
        metrics |= {f"level/{task.generator}": task.level} if self.config.curriculum else {}
        return Episode(reward=reward, metrics=metrics, output=output, answer=answer)

    async def score_group(self, task: Problem, episodes: list[Episode]) -> list[float]:
        rewards, ticket = [episode.total_reward() for episode in episodes], current_ticket.get()
        if self.config.curriculum and ticket.training and task.level is not None:
            self.curriculum.observe(task.generator, task.level, ticket.number, fmean(rewards))
        return rewards


if __name__ == "__main__":
    ReasoningGym.cli()
