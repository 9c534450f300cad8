"""`BaseEnv`, the class that an environment subclasses."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from envlib.clients.inference import InferenceClient
from envlib.config import APIServerConfig, BaseEnvConfig
from envlib.env.episode_runner import EpisodeRunner
from envlib.env.episode_runner import Split as Split
from envlib.env.scored_items import Item, ScoredDataItem
from envlib.policy.policy import Policy
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import load_tokenizer
from envlib.types.episode import Episode
from envlib.types.plain import plain_metrics
from envlib.types.ticket import current_ticket, task_index


class BaseEnv:
    """A task to train on. A subclass writes `tasks` and `rollout`, and every other hook is optional.

        class Sums(BaseEnv):
            def tasks(self, split):
                return [(a, a + 1) for a in (range(100) if split == "train" else range(100, 120))]

            async def rollout(self, task, policy):
                completion = await policy.chat(f"What is {task[0]} + {task[1]}?", max_tokens=16)
                return Episode(reward=float(str(sum(task)) in completion.text))

    Distaff runs `env.group_size` episodes of each task, and sends them to the trainer as one group. The
    hooks from `config_init` on have the names and meanings that they have in Atropos.

    Args:
        config: The `env` section of the config, as an instance of `env_config_cls`.
        server_configs: The inference servers to sample from.
        slurm, testing: Ignored. Subclasses that were written for Atropos pass them.

    Attributes:
        config: The environment's settings.
        server: The client of the inference servers. In `rollout`, use the policy, which records its tokens.
        eval_metrics: Pairs of a name and a value, to which `evaluate` adds its results.
    """

    name: ClassVar[str | None] = None
    """The name in metrics and logs. The default is the name of the class in lower case."""
    env_config_cls: ClassVar[type[BaseEnvConfig]] = BaseEnvConfig
    """Set this to a subclass of `BaseEnvConfig` to add settings. Each field becomes a key and a flag."""
    server_config_cls: ClassVar[type[APIServerConfig]] = APIServerConfig
    """The class of the `openai` section of the config."""
    ignored_flags: ClassVar[tuple[str, ...]] = ()
    """Flags of Atropos's command line that are accepted, so that existing scripts keep working."""
    state_file: Path | None = None
    """A file in which to keep state, such as a curriculum's, across a resume. `serve` and `process` set it
    before the first task, and delete what an earlier run has left there. Other commands leave it `None`."""

    def __init__(
        self,
        config: BaseEnvConfig,
        server_configs: APIServerConfig | Sequence[APIServerConfig] = (),
        slurm: bool = False,
        testing: bool = False,
    ) -> None:
        servers = [server_configs] if isinstance(server_configs, APIServerConfig) else list(server_configs)
        self.config = config
        self.server = InferenceClient(servers or APIServerConfig(), config.temperature)
        self.eval_metrics: list[tuple[str, float]] = []
        self.episode_runner = EpisodeRunner(self, BaseEnv)

    # What an author writes.

    def tasks(self, split: Split) -> Sequence[Any]:
        """Return the tasks to train on if `split` is "train", or the held-out tasks if it is "eval".

        A task is any value that `rollout` understands. This is called once for each split, after `setup`.
        The result needs only a length and indexing, so it may load or generate its tasks lazily.
        """
        return []

    async def rollout(self, task: Any, policy: Policy) -> Episode:
        """Run one episode of a task, and return `Episode(reward=...)`.

        Call `policy.chat` or `policy.complete` any number of times. The tokens of every completion are
        trained with the episode's reward. An exception is counted as an error, and never becomes a reward.

        Args:
            task: This episode's own copy of one of the values from `tasks`.
            policy: The model that is being trained, for this episode alone.
        """
        raise DistaffError(f"{type(self).__name__} needs an `async def rollout(self, task, policy)`")

    async def score_group(self, task: Any, episodes: list[Episode]) -> Sequence[Any]:
        """Return the rewards of a task's episodes, if they depend on each other, as in a ranking or a vote.

            async def score_group(self, task, episodes):
                majority = statistics.mode(episode.answer for episode in episodes)
                return [float(episode.answer == majority) for episode in episodes]

        With this hook, `rollout` may return an `Episode` without a reward. An exception makes every episode
        of the group an error. Evaluation calls the hook on a task's samples only if one has no reward.

        Args:
            task: One of the values from `tasks`.
            episodes: The episodes that did not fail, with their `output`, `answer`, `reward` and `metrics`.

        Returns:
            For each episode a number, a dict with the reward of each player, or an `Episode` with `parts`,
            further `metrics` or an `error`.
        """
        raise NotImplementedError

    async def grade(self, task: Any, output: str) -> Episode:
        """Return the reward of a saved `output` for a task, without any shaping that training adds.

        Only the `score` command calls this.
        """
        raise NotImplementedError

    def all_tasks(self) -> Sequence[Any]:
        """Return the tasks in which the `score` command looks up the ids of saved outputs.

        A task's id is its `id` key or attribute. If it has none, its id is its index in this sequence.
        """
        return [*self.cached_tasks("eval"), *self.cached_tasks("train")]

    async def preflight(self) -> None:
        """Check whatever needs the server or the tokenizer. Raise a `DistaffError` to refuse to start.

        This runs once, after `setup` and before the first episode.
        """

    # What an author calls.

    def cached_tasks(self, split: Split) -> Sequence[Any]:
        """Return the result of `tasks(split)`, without computing it a second time."""
        return self.episode_runner.tasks(split)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that `env.tokenizer_name` names, or else that of the server's model."""
        if self.config.tokenizer_name:
            return load_tokenizer(self.config.tokenizer_name)
        return self.server.model.tokenizer(None, "env.tokenizer_name")

    @classmethod
    def cli(cls) -> None:
        """Run the `serve`, `process`, `evaluate` or `score` command, according to `sys.argv`.

        Call this at the end of an environment's file, under `if __name__ == "__main__"`.
        """
        from envlib.commands.cli import run_cli

        run_cli(cls)

    # Lower-level hooks. Their defaults build on `tasks` and `rollout`.

    @classmethod
    def config_init(cls) -> tuple[BaseEnvConfig, list[APIServerConfig]]:
        """Return the default `env` and `openai` settings, which a config file and flags then override."""
        return cls.env_config_cls.model_construct(), [APIServerConfig()]

    @staticmethod
    def adapt_config(values: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of a config file in Distaff's layout, if the file may have another."""
        return values

    async def setup(self) -> None:
        """Load data and other resources. This runs once, before `tasks`, and the server may not be up yet."""

    async def get_next_item(self) -> Item:
        """Return the next task to train on. By default, each epoch has every task once, in a seeded order."""
        tasks, ticket = self.cached_tasks("train"), current_ticket.get()
        return self.episode_runner.copy_task(tasks[task_index(ticket.seed, ticket.number, len(tasks))])

    async def collect_trajectory(self, item: Item) -> tuple[ScoredDataItem | None, list[Item]]:
        """An alternative to `rollout`, for an environment that builds its own tokens and masks.

        Return one scored sequence, or `None` to skip it, and a list of further items to train on later.
        """
        raise NotImplementedError

    async def collect_trajectories(self, item: Item) -> tuple[Any, list[Item]]:
        """An alternative to `rollout`, for an environment that builds a whole group at once.

        Return a `ScoredDataGroup`, a list of them, or `None` to skip the item; and a list of further items.
        """
        if self.episode_runner.overrides("collect_trajectory"):
            return await self.episode_runner.collect_items(item)
        groups = [serialized.group() for serialized in await self.episode_runner.run_groups(item)]
        return groups if len(groups) > 1 else groups[0], []

    async def evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Run the first `env.eval_tasks` held-out tasks, and add the results to `eval_metrics`."""
        tasks, runner = self.cached_tasks("eval"), self.episode_runner
        if selected := [tasks[index] for index in range(min(len(tasks), self.config.eval_tasks))]:
            self.eval_metrics += (await runner.evaluate("evaluation", selected, runner.journal)).items()

    async def wandb_log(self, wandb_metrics: dict[str, Any] | None = None) -> None:
        """Log metrics of the environment's own. This is called after each group and each evaluation.

        Override it, and pass a dict on to `super().wandb_log`. Its numbers join the run's metrics.
        """
        self.episode_runner.logged_metrics |= plain_metrics(wandb_metrics or {})
