"""`EpisodeRunner`: runs an environment's episodes, each with a time limit and with its errors counted."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import traceback
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from envlib.env.evaluation import SAMPLE_STRIDE, evaluate_tasks
from envlib.env.isolation.containment import contain, root_causes
from envlib.env.isolation.crashes import CrashGuard, SetAside, task_label
from envlib.env.isolation.task_copies import TaskCopier
from envlib.env.rewards import (
    Played,
    check_players,
    check_turns,
    groups_of,
    shaping_of,
    with_scores,
    with_weighted_parts,
)
from envlib.env.scored_items import Item, group_of_items
from envlib.env.timeouts import time_limit
from envlib.env.transcripts import Transcripts
from envlib.policy.policy import Policy
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.redaction import redact
from envlib.runtime.warn_once import warn_once
from envlib.storage.journal import Journal
from envlib.types.episode import Episode
from envlib.types.group import ScoredDataGroup
from envlib.types.plain import plain_json, plain_reward, plain_text
from envlib.types.serialization import SerializedGroup
from envlib.types.ticket import current_ticket

log = logging.getLogger("distaff")

Split = Literal["train", "eval"]
"""Which tasks `BaseEnv.tasks` is asked for: those to train on, or the held-out ones."""
T = TypeVar("T")


class EpisodeRunner:
    """The engine beneath one environment. `EnvRunner` and the default hooks of `BaseEnv` call it.

    `env` is the environment, and `base` is `BaseEnv`, whose hooks are the defaults. They are not typed
    more exactly because `BaseEnv` imports this module.
    """

    def __init__(self, env: Any, base: type) -> None:
        self.env, self._base = env, base
        self.slots = asyncio.Semaphore(env.config.max_episodes)
        """Limits the episodes that run at once."""
        self.splits: dict[Split, Sequence[Any]] = {}
        self.logged_metrics: dict[str, float] = {}
        """What the environment has passed to `wandb_log` since the last `take_metrics`."""
        self.journal: Journal | None = None
        """Where the default `evaluate` hook saves its predictions, if anywhere."""
        self.saves_chats = False
        """Whether each prediction also holds the `messages` of its episode's last call."""
        self.transcripts: Transcripts | None = None
        """If this is set, the next call of `evaluate` fills it with its episodes."""
        self.has_tokenizer = True
        self.crash_guard: CrashGuard | None = None
        """Set if a launcher restarts this process when it dies."""
        self.copy_task = TaskCopier(env)
        """Every hook gets its task through this, so that the stored tasks never change."""
        self._logged_errors: set[str] = set()

    def overrides(self, hook: str) -> bool:
        """Whether the environment has its own version of a hook."""
        return hook in vars(self.env) or getattr(type(self.env), hook) is not getattr(self._base, hook)

    def tasks(self, split: Split) -> Sequence[Any]:
        """The result of the `tasks` hook, which is called once for each split."""
        if split not in self.splits:
            tasks = type(self.env).tasks(self.env, split)  # an author may keep a list in `self.tasks`
            self.splits[split] = tasks if hasattr(tasks, "__getitem__") else list(tasks)
        return self.splits[split]

    def guarded(self, label: Callable[[], str]) -> contextlib.AbstractAsyncContextManager[None]:
        """Run one task in the block, so that it can be found and set aside if it kills the process."""
        return self.crash_guard.running(label()) if self.crash_guard else contextlib.nullcontext()

    def on_run_update(self, name: str, run_dir: str, version: int, final_step: int) -> None:
        """Called with the state of the run. Only an environment that saves state of its own needs it."""

    async def take_metrics(self) -> dict[str, float]:
        """Call the `wandb_log` hook, and return the metrics that have been logged since the last call."""
        await contain(self._call_log_hook)
        metrics, self.logged_metrics = self.logged_metrics, {}
        return metrics

    async def collect(self, item: Item) -> tuple[Any, list[Item]]:
        """The group or groups of one item, and a backlog of further items."""
        limited_per_episode = self.overrides("rollout") or self.overrides("collect_trajectory")
        async with time_limit(0 if limited_per_episode else self.env.config.worker_timeout):
            if self.overrides("collect_trajectories") or self.overrides("collect_trajectory"):
                return await contain(lambda: self.env.collect_trajectories(self.copy_task(item)))
            return await self.run_groups(item), []  # no hook needs its arrays turned into lists

    async def run_groups(self, task: Any) -> list[SerializedGroup]:
        """The training episodes of the `rollout` hook, as one group for each player."""
        members = range(self.env.config.group_size)
        played = await asyncio.gather(*(self._record(task, member, training=True) for member in members))
        return groups_of(await self._score(task, played), self.env.config)

    async def collect_items(self, item: Item) -> tuple[ScoredDataGroup, list[Item]]:
        """A group of sequences from the `collect_trajectory` hook, and their backlogs."""

        async def collect() -> tuple[Any, list[Item]]:
            scored, backlog = await self.env.collect_trajectory(self.copy_task(item))
            if scored is not None:  # converted here, so that a bad value fails only this sequence
                scored = {**scored, "scores": plain_reward(scored["scores"])}
                if "messages" in scored:
                    scored["messages"] = plain_json(scored["messages"])
            return scored, list(backlog or [])

        results = await asyncio.gather(*(self.attempt(collect) for _ in range(self.env.config.group_size)))
        pairs = [result for result in results if not isinstance(result, str)]
        errors = [result for result in results if isinstance(result, str)]
        errors += ["Skipped: collect_trajectory returned None" for scored, _ in pairs if scored is None]
        group = group_of_items([scored for scored, _ in pairs if scored is not None], errors)
        return group, [later for _, backlog in pairs for later in backlog]

    async def run_episode(self, task: Any, member: int, training: bool) -> Episode:
        """One episode with its traces. `member` is its index in its group, which decides its seed."""
        return self._with_traces(await self._record(task, member, training), training)

    async def grade(self, task: Any, output: str) -> Episode:
        """The result of the `grade` hook for a saved output. A failure is an episode with an error."""

        async def grade() -> Episode:
            return self._checked("grade", await self.env.grade(self.copy_task(task), output))

        result = await self.attempt(grade)
        return Episode(error=result) if isinstance(result, str) else result

    async def evaluate(self, title: str, tasks: Sequence[Any], journal: Journal | None) -> dict[str, float]:
        """Sample each task `env.eval_samples` times, and return the metrics. `title` is for display."""

        # Episodes wait for `slots` in order. If all of these queued at once, training would wait behind them.
        admitted = asyncio.Semaphore(self.env.config.max_episodes)
        transcripts, self.transcripts = self.transcripts, None
        if transcripts:
            transcripts.begin(tasks, self.env.config.eval_samples)

        async def run(task: Any, member: int) -> Episode:
            sample, place = divmod(member, SAMPLE_STRIDE)
            try:
                async with admitted, self.guarded(partial(task_label, task, "held-out", place)):
                    played = await self._record(task, member, training=False)
            except SetAside as error:
                return Episode(error=self.describe_error(error))
            if transcripts:
                transcripts.add_chats(place, sample, played.traces)
            return self._with_traces(played, training=False)

        async def score(task: Any, episodes: list[Episode]) -> list[Episode]:
            return [episode for episode, _ in await self._score(task, [Played(e, {}) for e in episodes])]

        config, serving = self.env.config, current_ticket.get().version is not None
        if not config.eval_temperature and (config.eval_samples > 1 or config.eval_top_p != 1):
            warn_once(
                "evaluation is greedy, so env.eval_samples and env.eval_top_p need an env.eval_temperature"
            )
        options = {"samples": config.eval_samples, "pass_reward": config.pass_reward, "score_group": score}
        return await evaluate_tasks(
            title,
            tasks,
            run,
            config.max_error_share,
            journal,
            not serving,
            transcripts=transcripts,
            **options,
        )

    async def attempt(self, work: Callable[[], Awaitable[T]]) -> T | str:
        """Run the author's code. If it fails, the result is the error's text, and never a reward."""
        async with self.slots:
            try:
                async with time_limit(self.env.config.worker_timeout):
                    return await contain(work)
            except Unreachable:
                raise
            except Exception as error:
                return self.describe_error(error)

    def describe_error(self, error: Exception) -> str:
        """The text that is stored for an error. The first error from each line of code is also logged."""
        root = root_causes(error)[0]
        cause = type(root).__name__
        try:
            detail = plain_text(redact(str(root)))
        except (Exception, SystemExit):
            detail = "(its __str__ failed)"
        frames = traceback.walk_tb(root.__traceback__)
        site = f"{cause} {[(frame.f_code.co_filename, line) for frame, line in frames]}"
        if site not in self._logged_errors:
            self._logged_errors.add(site)
            shown = error if isinstance(error, ExceptionGroup) else root
            trace = None if isinstance(shown, DistaffError | TimeoutError) else shown
            log.warning("an episode failed (repeats are only counted). %s: %s", cause, detail, exc_info=trace)
        return f"{cause}: {detail:.500}"

    async def _call_log_hook(self) -> None:
        await self.env.wandb_log({})

    async def _score(self, task: Any, played: list[Played]) -> list[Played]:
        """Give the episodes that did not fail the rewards of the `score_group` hook, if there is one."""
        finished = [entry for entry in played if entry.episode.error is None]
        if not finished or not self.overrides("score_group"):
            return played

        async def score() -> list[Played]:
            scores = await self.env.score_group(self.copy_task(task), [episode for episode, _ in finished])
            return with_scores(finished, scores, shaping_of(self.env.config).weights)

        result = await self.attempt(score)
        scored = (
            itertools.repeat(Played(Episode(error=result), {})) if isinstance(result, str) else iter(result)
        )
        return [next(scored) if entry.episode.error is None else entry for entry in played]

    async def _record(self, task: Any, member: int, training: bool) -> Played:
        """An episode, and the token sequences to train on."""
        env, ticket = self.env, current_ticket.get()
        seed = f"{ticket.seed}/{ticket.number}/{member}"
        policy = Policy(
            env.server,
            env.tokenizer if self.has_tokenizer else None,
            env.config,
            training=training,
            seed=seed,
            version=ticket.version,
            routing_key=ticket.routing_key if training else seed,
        )

        async def rollout() -> Played:
            episode = self._checked("rollout", await env.rollout(self.copy_task(task), policy))
            if episode.output is None:
                episode = dataclasses.replace(episode, output=plain_json(policy.last_text))
            if episode.error is not None:
                return Played(episode, {})
            traces = {name: player.recorded for name, player in policy.players.items() if player.recorded}
            if not traces:
                raise DistaffError(
                    "rollout gave a reward without calling the policy, or with `train=False` only"
                )
            check_players(episode, traces)
            check_turns(episode, policy.players)
            return Played(episode, traces)

        try:
            result = await self.attempt(rollout)
        finally:
            policy.players.clear()  # ends a reference cycle, which would keep the tokens in memory
        return Played(Episode(error=result), {}) if isinstance(result, str) else result

    def _with_traces(self, played: Played, training: bool) -> Episode:
        """Return the episode with its tokens as lists, unless nothing will read them."""
        by_player = played.traces.values() if training or self.saves_chats else []
        traces = [recorded.trace() for sequences in by_player for recorded in sequences]
        return dataclasses.replace(played.episode, traces=traces)

    def _checked(self, hook: str, episode: object) -> Episode:
        """Return a hook's episode with plain values that the author's code cannot change afterwards."""
        if not isinstance(episode, Episode):
            raise DistaffError(f"{hook} must return Episode(reward=...), but returned {episode!r:.60}")
        may_wait = hook == "rollout" and self.overrides("score_group")
        if episode.reward is None and episode.error is None and not may_wait:
            if not episode.turn_rewards:
                raise ValueError(f"{hook} returned an episode with neither a reward nor an error")
            episode = dataclasses.replace(episode, reward=0.0)
        episode = dataclasses.replace(
            episode,
            error=episode.error and redact(episode.error),
            metrics=dict(episode.metrics),
            output=plain_json(episode.output),
            answer=plain_json(episode.answer),
        )
        if episode.reward is None:  # `score_group` may still give it parts
            return episode
        return with_weighted_parts(episode, shaping_of(self.env.config).weights)
