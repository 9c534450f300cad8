"""`EnvRunner`: calls an environment's hooks, and gives each command validated groups or metrics."""

import asyncio
import itertools
import logging
from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

from envlib.config import BaseEnvConfig, mutable_keys, public_settings
from envlib.env.base import BaseEnv
from envlib.env.health import HealthMonitor
from envlib.env.inputs import EnvInputs
from envlib.env.isolation.containment import contain
from envlib.env.isolation.crashes import task_label
from envlib.env.scored_items import plain_fields, review_fields
from envlib.env.temperatures import assign_temperatures, check_default_temperature
from envlib.env.timeouts import ThreadPerCall
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.redaction import redact
from envlib.runtime.warn_once import warn_once
from envlib.types.group import ScoredDataGroup
from envlib.types.plain import plain_metrics
from envlib.types.protocol import MAX_SKIPPED_TASKS, TaskSkipping
from envlib.types.sampled_calls import SampledCall, recording_calls
from envlib.types.serialization import SerializedGroup
from envlib.types.ticket import Ticket, current_ticket, task_index

log = logging.getLogger("distaff")


def env_name(cls: type[BaseEnv], config: BaseEnvConfig) -> str:
    return config.name or cls.name or cls.__name__.lower()


def _failed_group(error: str) -> SerializedGroup:
    return SerializedGroup.of(ScoredDataGroup(errors=[error]))


class EnvRunner:
    """Drives one environment on behalf of a command. The function of each `Command` receives one.

        await runner.start()
        groups = await runner.groups(0)
        metrics = await runner.evaluation()

    Args:
        env: The environment.
        seed: The seed of the run. With a ticket's number, it determines the task and the sampling seeds.
        wait_timeout: How many seconds to wait for a server that does not respond.

    Attributes:
        name: The environment's name in metrics and logs.
        episodes: The environment's `EpisodeRunner`, which runs single episodes.
        inputs: Fingerprints what the environment's results depend on.
        health: Watches the share of errors and the variance of the rewards.
    """

    def __init__(self, env: BaseEnv, seed: int, wait_timeout: float) -> None:
        self.env, self.episodes, self.wait_timeout = env, env.episode_runner, wait_timeout
        self.name = env_name(type(env), env.config)
        self.seed = seed
        self.inputs = EnvInputs(env)
        self.health = HealthMonitor(self.name, env.config.max_error_share)
        self._seed = f"{seed}/{self.name}"
        self._task_counter = itertools.count()
        self._backlog: deque[Any] = deque()
        self._items: dict[int, tuple[Any, int | None]] = {}
        """For each open ticket, its item and that item's index among the training tasks, if it has one."""
        for server in env.server.pool.servers:
            server.service.wait_timeout = wait_timeout

    async def start(self, training: bool = True) -> None:
        """Call `setup`, load the tasks, and then `connect`.

        The data is loaded first, so that a bad file is reported without waiting for a server.
        """
        await self.load(training)
        await self.connect(training)

    async def load(self, training: bool = True) -> None:
        """Call `setup` and load the tasks, noting which data they come from."""
        env = self.env
        if training:
            check_default_temperature(env.config.temperature)
        asyncio.get_running_loop().set_default_executor(ThreadPerCall())
        with self.inputs.loading():
            await env.setup()
            needs_tasks = training and not self.episodes.overrides("get_next_item")
            if needs_tasks and not len(env.cached_tasks("train")):
                raise DistaffError(f"{self.name} has no training tasks: `tasks('train')` returned none")
            env.cached_tasks("eval")

    async def connect(self, training: bool = False) -> None:
        """Wait for the inference server, load the tokenizer, and call `preflight`.

        Unless `training` is set, a hosted model without a public tokenizer is sampled as text.
        """
        env, model = self.env, self.env.server.model
        urls = ", ".join(server.service.url for server in env.server.pool.servers)
        log.info("%s samples from %s at %s", self.name, model.name, urls)
        try:
            _ = env.tokenizer
        except DistaffError:
            if training or env.config.tokenizer_name or (model.takes_token_ids and not env.server.text_only):
                raise
            log.info("no tokenizer was found for %s, so prompts are sent as text", model.name)
            self.episodes.has_tokenizer, env.server.text_only = False, True
        await env.preflight()

    def settings(self, command: str, data: bool = True) -> dict[str, Any]:
        """Return the settings and fingerprints that a command's results depend on, for `open_journal`.

        With `data=False`, the data is left out, so the tasks need not be loaded yet.
        """
        values, mutable = public_settings(self.env.config), mutable_keys(self.env.config)
        mutable |= {"eval_tasks", "eval_samples", "pass_reward"}  # these only select among saved results
        mutable |= {"eval_temperature", "eval_top_p"} if command == "process" else set()
        fixed = {f"env.{key}": values[key] for key in values if key not in mutable}
        model = self.env.server.model
        fixed |= {"model": model.source, "adapter": model.name if model.is_adapter else None}
        fixed |= self.inputs.for_journal(data)
        return {"command": command, "env": self.name, "seed": self.seed} | fixed

    def task_skipping(self) -> TaskSkipping | None:
        """Return what the rollout API needs for `env.skip_epochs`, if that is set. Call `load` first."""
        config = self.env.config
        if not config.skip_epochs:
            return None
        if self.episodes.overrides("get_next_item"):
            raise DistaffError("env.skip_epochs needs the tasks of `tasks`, but `get_next_item` picks them")
        if not config.ensure_scores_are_not_same:
            raise DistaffError("env.skip_epochs skips dropped tasks, so it needs ensure_scores_are_not_same")
        if (count := len(self.env.cached_tasks("train"))) > MAX_SKIPPED_TASKS:
            raise DistaffError(f"env.skip_epochs takes up to {MAX_SKIPPED_TASKS:,} tasks, but has {count:,}")
        return TaskSkipping(seed=self._seed, tasks=count, epochs=config.skip_epochs)

    async def groups(self, number: int, version: int | None = None) -> list[ScoredDataGroup]:
        """Like `serialized_groups`, but with the per-token fields as lists."""
        return [serialized.group() for serialized in await self.serialized_groups(number, version)]

    async def serialized_groups(self, number: int, version: int | None = None) -> list[SerializedGroup]:
        """Sample the task of ticket `number`, when `version` is the latest published weight version.

        The result is one group, unless a hook returns several. The group with the ticket's own key comes
        last, because posting it completes the ticket. If the task failed, that group has no sequences, and
        its `errors` give the reason.
        """
        current_ticket.set(Ticket(self._seed, number, version))
        start_index = next(self._task_counter)
        try:
            groups = await contain(partial(self._collect, number))
        except asyncio.CancelledError:
            self.health.observe(start_index, [])  # the item is kept for when the ticket is reissued
            raise
        except Unreachable:
            raise
        except Exception as error:
            groups = [_failed_group(self.episodes.describe_error(error))]
        self._items.pop(number, None)
        metadata = [serialized.metadata for serialized in groups]
        for index, group in enumerate(metadata):
            group.env, group.key = self.name, f"{number}.{index}" if index else str(number)
            group.errors = list(map(redact, group.errors))
        metadata[0].metrics |= await self.episodes.take_metrics()
        self.health.observe(start_index, metadata)
        return [*groups[1:], groups[0]]

    async def evaluation(self, version: int | None = None) -> dict[str, float]:
        """Call the `evaluate` hook, and return its metrics without any `eval/` prefix."""
        current_ticket.set(Ticket(self._seed, 0, version, training=False))
        if self.episodes.overrides("evaluate"):
            async with self.episodes.guarded(lambda: "the evaluate hook"):
                await contain(self.env.evaluate)
        else:
            await self.env.evaluate()
        metrics = plain_metrics(dict(self.env.eval_metrics)) | await self.episodes.take_metrics()
        self.env.eval_metrics = type(self.env.eval_metrics)()  # an author may keep a dict there
        return {name.removeprefix("eval/"): value for name, value in metrics.items()}

    async def _next_item(self, number: int) -> tuple[Any, int | None]:
        if self._backlog:
            return self._backlog.popleft(), None
        item = await self.env.get_next_item()
        if self.episodes.overrides("get_next_item"):
            return item, None
        return item, task_index(self._seed, number, len(self.env.cached_tasks("train")))

    async def _collect(self, number: int) -> list[SerializedGroup]:
        # A `Policy` keeps its own record, which needs far less memory.
        by_hand = any(map(self.episodes.overrides, ("collect_trajectory", "collect_trajectories")))
        with recording_calls() if by_hand else nullcontext(list[SampledCall]()) as calls:
            if number not in self._items:
                self._items[number] = await self._next_item(number)
            item, index = self._items[number]
            async with self.episodes.guarded(partial(task_label, item, "training", index)):
                result, backlog = await self.episodes.collect(item)
        if backlog and self.env.config.skip_epochs:
            warn_once("a backlog item takes a task's ticket, so env.skip_epochs may skip the wrong task")
        self._backlog += backlog or []
        results = result if isinstance(result, list) else [result]
        groups = [self._serialize(group, calls) for group in results if group is not None]
        return groups or [_failed_group("Skipped: collect_trajectories returned None")]

    def _serialize(self, result: Any, calls: list[SampledCall]) -> SerializedGroup:
        """Validate a hook's result, which may have been filled like a dict, and serialize it."""
        if isinstance(result, SerializedGroup):
            result.check()
            return result
        group = ScoredDataGroup.model_validate(plain_fields(result))
        review_fields(group)
        serialized = SerializedGroup.of(group)
        serialized.check()
        given = result.model_fields_set if isinstance(result, ScoredDataGroup) else result
        default = self.env.config.temperature
        assign_temperatures(group, "temperature" in given, calls, default, lambda: self.env.tokenizer)
        serialized.metadata.temperature, serialized.metadata.overrides = group.temperature, group.overrides
        return serialized
