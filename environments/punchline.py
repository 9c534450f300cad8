"""Punchline VR-CLI: reward the reasoning that makes a joke's true punchline more likely."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated

from pydantic import Field, SecretStr, StringConstraints

from environments.common.demonstrations import DEMONSTRATE, Chat, answered
from environments.punchline_tasks.fixed_reasoning import FixedReasoning
from environments.punchline_tasks.posts import Joke, read_jokes
from environments.punchline_tasks.reward import Judge, Scorer
from environments.punchline_tasks.reward_model import LocalScorer, RemoteScorer
from envlib import (
    MUTABLE_ON_RESUME,
    APIServerConfig,
    BaseEnv,
    BaseEnvConfig,
    Device,
    Dtype,
    Episode,
    Policy,
    Split,
    Unreachable,
    current_ticket,
    hold_out,
    normalize_answer,
    render_chat,
    run_cli,
)

DATASET = "SocialGrep/one-million-reddit-jokes"
LOCAL_REWARD_MODEL = "Qwen/Qwen3-1.7B-Base"
OPEN, CLOSE = "<think>", "</think>"
Reasoning = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

SYSTEM = (
    "The user gives the opening of a joke. Find a punchline that takes the listener by surprise, fits once "
    f"it is heard, and needs no explaining. Work it out between {OPEN} and {CLOSE}, and then tell it."
)
EXAMPLE = [
    {"role": "user", "content": "Why did the lamp fail its exam?"},
    {
        "role": "assistant",
        "content": f"{OPEN}A lamp can be bright, and so can a pupil.{CLOSE}It was not very bright.",
    },
    {"role": "user", "content": "What does a baker do at the gym?"},
    {"role": "assistant", "content": f"{OPEN}Rolls are bread, and also an exercise.{CLOSE}Forward rolls."},
]
WORKED_JOKES = (
    "Jokes like it:\nQuestion: Why did the lamp fail its exam?\nAnswer: It was not very bright.\n"
    "Question: What does a baker do at the gym?\nAnswer: Forward rolls."
)


class PunchlineConfig(BaseEnvConfig):
    """The settings of the `punchline` environment."""

    max_tokens: int = Field(3000, ge=1, description="Most tokens of reasoning, including its tags.")
    eval_tasks: int = Field(64, ge=0, description="Most held-out jokes in an evaluation.")
    held_out: float = Field(0.2, ge=0, le=1, description="Share of the questions kept for evaluation.")
    min_score: int = Field(75, description="Posts with fewer votes are left out.")
    coach: bool = Field(
        False, description=f"Show two examples and open `{OPEN}`, for a model that has not learned to reason."
    )
    fixed_reasonings: Annotated[list[Reasoning], MUTABLE_ON_RESUME] = Field(
        ["What?", "It's a dad joke, lol.", WORKED_JOKES],
        description="Evaluation reports the reward of the best of these as `baseline`.",
    )
    reward_model: str | None = Field(
        None, description=f"The frozen model. Default: `{LOCAL_REWARD_MODEL}`, or the first a server lists."
    )
    reward_device: Annotated[Device, MUTABLE_ON_RESUME] = Field(
        "auto", description="`cpu`, `cuda` or `cuda:N`, for a local reward model."
    )
    reward_dtype: Dtype = Field("auto", description="`float32` or `bfloat16`. `auto` is `bfloat16` on a GPU.")
    reward_base_url: Annotated[str | None, MUTABLE_ON_RESUME] = Field(
        None, description="A server that holds the reward model."
    )
    reward_api_key: SecretStr | None = Field(None, description="That server's key. Never saved or logged.")
    reward_tokenizer: str | None = Field(None, description="Tokenizer, if not named like `reward_model`.")


class Punchline(BaseEnv):
    """Reason about a joke's opening.

    The reward is how much that helps a frozen model predict the punchline.
    """

    name = "punchline"
    env_config_cls = PunchlineConfig
    config: PunchlineConfig

    # Data, and the reward model.

    async def setup(self) -> None:
        config = self.config
        self.jokes = read_jokes(config.data or DATASET, config.min_score)
        self.training, self.held_out = hold_out(
            self.jokes, config.held_out, lambda joke: normalize_answer(joke.question)
        )
        self.scorer: Scorer
        if config.reward_base_url:
            server = APIServerConfig(
                base_url=config.reward_base_url, model_name=config.reward_model, api_key=config.reward_api_key
            )
            self.scorer = RemoteScorer(server, config.reward_tokenizer, self.server.service.wait_timeout)
        else:
            name = config.reward_model or LOCAL_REWARD_MODEL
            self.scorer = LocalScorer(name, config.reward_device, config.reward_dtype)
        self.judge = Judge(self.scorer)

    async def preflight(self) -> None:
        if isinstance(self.scorer, LocalScorer):
            if self.scorer.on_gpu:  # a starting vLLM would count the model against its memory share
                await self.server.wait_for_servers()
            await self.scorer.load()

    def tasks(self, split: Split) -> list[Joke]:
        return self.training if split == "train" else self.held_out

    def all_tasks(self) -> list[Joke]:
        return self.jokes

    # Rollout.

    async def rollout(self, task: Joke, policy: Policy) -> Episode:
        self._require_frozen_reward_model()
        chat = self._chat(task)
        prefill = OPEN if self.config.coach and not self._template_opens_tag(chat) else ""
        # The model's own punchline earns nothing, so it is never sampled, and never trained.
        completion = await policy.chat(chat, prefill=prefill, stop=CLOSE)
        # Decode the token ids: the text leaves out the closing tag, and the tags may be special tokens.
        generated = self.tokenizer.decode(completion.token_ids, clean_up_tokenization_spaces=False)
        opened = self.tokenizer.decode(completion.prompt_ids[-16:]).rstrip().endswith(OPEN)
        episode = await self.grade(task, OPEN * opened + generated)
        if policy.training:
            return episode
        metrics = {"punchline_recall": recall(episode.answer or "", task)}
        if self.config.fixed_reasonings:
            metrics["baseline"] = await self._baseline.reward(task)
        return replace(episode, metrics=episode.metrics | metrics)

    def _chat(self, task: Joke) -> Chat:
        examples = EXAMPLE if self.config.coach else []
        return [{"role": "system", "content": SYSTEM}, *examples, {"role": "user", "content": task.question}]

    def _template_opens_tag(self, chat: list[dict[str, str]]) -> bool:
        """Whether the chat template already ends the prompt with the opening tag."""
        return render_chat(self.tokenizer, chat, **self.config.chat_template_kwargs).rstrip().endswith(OPEN)

    # Reward.

    async def grade(self, task: Joke, output: str) -> Episode:
        reasoning, closed, _ = output.partition(OPEN)[2].partition(CLOSE)
        reasoning = reasoning.strip() if closed else ""
        reward = await self.judge.reward(task, reasoning) if reasoning else -1.0
        metrics = {
            "reasoned": float(bool(reasoning)),
            "has_punchline": float(contains(reasoning, task.punchline)),
        }
        return Episode(reward=reward, metrics=metrics, output=output, answer=reasoning)

    @cached_property
    def _baseline(self) -> FixedReasoning:
        tasks = self.cached_tasks("eval")  # a subclass's sequence may not support slices
        evaluated = [tasks[index] for index in range(min(len(tasks), self.config.eval_tasks))]
        return FixedReasoning(self.judge, self.config.fixed_reasonings, evaluated)

    def _require_frozen_reward_model(self) -> None:
        """Refuse a reward model on a server whose weights are being trained.

        The check runs in each rollout, because only a ticket tells whether there is a trainer.
        """
        if isinstance(self.scorer, RemoteScorer) and current_ticket.get().version is not None:
            services = [self.scorer.service, *(server.service for server in self.server.pool.servers)]
            reward_url, *policy_urls = (s.url.replace("//localhost", "//127.0.0.1") for s in services)
            if reward_url in policy_urls:
                raise Unreachable(
                    "env.reward_base_url is the server in training. The reward model must be frozen"
                )

    # Demonstrations.

    async def demonstration(self, task: Joke) -> list[Chat]:
        """Tell two jokes and restate the question, which gives the reward model a few-shot prompt."""
        return [answered(self._chat(task), f"{OPEN}{WORKED_JOKES}\nQuestion: {task.question}{CLOSE}")]

    @classmethod
    def cli(cls) -> None:
        run_cli(cls, demonstrate=DEMONSTRATE)


def contains(reasoning: str, punchline: str) -> bool:
    """Whether the reasoning has the punchline as whole words, ignoring case, punctuation and articles."""
    words = normalize_answer(punchline)
    return f" {words} " in f" {normalize_answer(reasoning)} " if words else punchline in reasoning


def recall(reasoning: str, joke: Joke) -> float:
    """Return the share of the punchline's words that the reasoning has, apart from those of the question."""
    new = set(normalize_answer(joke.punchline).split()) - set(normalize_answer(joke.question).split())
    return len(new.intersection(normalize_answer(reasoning).split())) / max(len(new), 1)


if __name__ == "__main__":
    Punchline.cli()
