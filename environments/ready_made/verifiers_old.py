"""Running an environment of verifiers' old API: a module with `load_environment`, and a `Rubric`."""

import copy
import functools
import inspect
import json
import signal
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from environments.ready_made.extras import library
from environments.ready_made.remote import check_endpoint
from envlib import DistaffError, Episode, Policy

_failures: ContextVar[list[Exception]] = ContextVar("failures")


class OldApi:
    """A loaded environment. Its rubric scores each episode alone, unless a function compares a group."""

    def __init__(self, name: str, options: dict[str, Any], allow_remote: bool) -> None:
        self._vf = library("verifiers", "verifiers")
        if not hasattr(self._vf, "Rubric"):
            raise DistaffError(f"{name} uses the old API of verifiers. Run: pip install 'verifiers==0.3.1'")
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            env = self._env = self._vf.load_environment(name, **options)
        finally:  # the library installs its own, which would keep a command from stopping cleanly
            for number, handler in handlers.items():
                signal.signal(number, handler)
        rubrics = list({id(rubric): rubric for rubric in _rubrics(env.rubric)}.values())
        for rubric in rubrics:
            rubric.funcs = list(map(_watched, rubric.funcs))
            if (judge := getattr(rubric, "judge_client", None)) and not allow_remote:
                check_endpoint(f"the judge of {name}", str(judge.base_url), options)
        self._compares = any(rubric.has_group_rewards for rubric in rubrics)
        training, held_out = env.build_dataset(), env.build_eval_dataset()
        self.training = [] if training is None else list(training)
        self.held_out = None if held_out is None else list(held_out)
        if self.held_out and self.training == self.held_out:  # one dataset under both names
            self.held_out = None

    @staticmethod
    def text(task: dict[str, Any]) -> str:
        """Return what identifies a task. In a game, the prompts are equal and only the answers differ."""
        return json.dumps(
            [task.get(key) for key in ("prompt", "answer", "info")], ensure_ascii=False, default=str
        )

    async def start(self) -> None:
        """The old API has no servers to start."""

    async def rollout(self, task: dict[str, Any], policy: Policy) -> Episode:
        async with policy.endpoint() as url:
            config = self._vf.ClientConfig(api_base_url=url, api_key_var="DISTAFF_NO_KEY", max_retries=0)
            client = library("verifiers.clients", "verifiers").resolve_client(config)
            try:
                state = await self._env.rollout(copy.deepcopy(task), client, "policy", {})
            finally:
                await client.close()
        if (error := state.get("error")) or state.get("timed_out"):
            await self._env.rubric.cleanup(state)
            raise error or TimeoutError("the environment's own time limit has passed")
        return Episode(state=state) if self._compares else (await self._score([state]))[0]

    async def score_group(self, episodes: list[Episode]) -> list[Any]:
        if self._compares:
            return await self._score([episode.state for episode in episodes])
        return [episode.reward for episode in episodes]

    async def _score(self, states: list[Any]) -> list[Episode]:
        failures: list[Exception] = []
        _failures.set(failures)
        try:
            await self._env.rubric.score_group(states)
        finally:
            for state in states:
                await self._env.rubric.cleanup(state)
        if failures:
            raise failures[0]
        return [Episode(reward=state["reward"], metrics=state["metrics"]) for state in states]


def _rubrics(rubric: Any) -> Iterator[Any]:
    """Yield a rubric, those in its group, and those of the environments that it routes to."""
    yield rubric
    routed = [env.rubric for env in getattr(rubric, "env_map", {}).values()]
    for inner in [*getattr(rubric, "rubrics", []), *routed]:
        yield from _rubrics(inner)


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record a reward function's failure, which the rubric would only log and turn into a score of 0."""

    @functools.wraps(function)
    async def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
            result = await result if inspect.isawaitable(result) else result
            return list(map(float, result)) if isinstance(result, list) else float(result)
        except Exception as error:
            _failures.get([]).append(error)
            raise

    return watched
