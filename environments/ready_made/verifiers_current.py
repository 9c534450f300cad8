"""Running a taskset of verifiers' current API, `verifiers.v1`."""

import asyncio
import copy
import importlib
import json
import secrets
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic import BaseModel

from environments.ready_made.extras import library
from environments.ready_made.remote import check_endpoint
from envlib import DistaffError, Episode, Policy

HARNESS = "distaff_harness"
"""verifiers finds a harness only by the name of a top-level module, so ours gets this second name."""


def _v1(module: str = "") -> Any:
    return library(f"verifiers.v1{module}", "verifiers")


class CurrentApi:
    """A loaded environment. One of its seats is the policy, and any other needs a client of its own."""

    def __init__(self, name: str, options: dict[str, Any], size: int, allow_remote: bool) -> None:
        vf, values = _v1(), copy.deepcopy(options)
        sys.modules[HARNESS] = importlib.import_module("environments.ready_made.verifiers_harness")
        values.setdefault("taskset", {})["id"] = name
        seats = _v1(".configs.agent").agent_config_fields(vf.resolve_env_config(copy.deepcopy(values)))
        trained = [seat for seat, agent in seats.items() if agent.client is None]
        if len(trained) != 1:
            raise DistaffError(
                f"one of the seats of {name} must be the policy, but {len(trained)} of {', '.join(seats)} "
                "have no client. Give each other seat a `model` and a `client.base_url` in env.options"
            )
        (self._seat,) = trained
        for seat, agent in seats.items():
            _run_locally(name, seat, agent, values.setdefault(seat, {}), allow_remote)
        config = vf.resolve_env_config(values)
        if not allow_remote:
            _refuse_remote(config, options)
        self._env = vf.load_environment(config)
        taskset = self._env.taskset
        self.training = list(taskset if taskset.bounded else taskset.take(size))
        self.held_out: list[Any] | None = None
        self._urls: dict[str, str] = {}
        """The endpoint of each running episode's policy, by the name of the model in its requests."""

    @staticmethod
    def text(task: Any) -> str:
        """Return what identifies a task: its prompt, or else all of its data."""
        data = task.data.model_dump(mode="json", exclude={"idx"})
        return json.dumps(data.get("prompt") or data, ensure_ascii=False)

    async def start(self) -> None:
        """Start the environment's servers. They stop when the event loop cancels its last tasks."""
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def serve() -> None:
            async with self._relay() as url, self._env.serving():
                self._client = _v1().EvalClientConfig(base_url=url, api_key_var="DISTAFF_NO_KEY")
                started.set_result(None)
                await asyncio.Future()

        self._serving = asyncio.create_task(serve())
        done, _ = await asyncio.wait([started, self._serving], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    @asynccontextmanager
    async def _relay(self) -> AsyncIterator[str]:
        """Serve every episode at one URL, because verifiers keeps a client for each URL until it stops."""
        aiohttp, web = library("aiohttp", "verifiers"), library("aiohttp.web", "verifiers")

        async def forward(request: Any) -> Any:
            body = await request.json()
            if (url := self._urls.get(body.get("model"))) is None:
                raise web.HTTPNotFound(text="no running episode has this model")
            async with session.post(f"{url}/{request.match_info['route']}", json=body) as reply:
                return web.Response(
                    body=await reply.read(), status=reply.status, content_type=reply.content_type
                )

        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/v1/{route:chat/completions|completions}", forward)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            await runner.setup()
            try:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            finally:
                await runner.cleanup()

    async def rollout(self, task: Any, policy: Policy) -> Episode:
        vf, model = _v1(), secrets.token_hex(16)
        async with policy.endpoint() as self._urls[model]:
            try:
                episode = await self._env.run_episode(
                    task, vf.ModelContext(model, self._client, vf.Sampling())
                )
            finally:
                del self._urls[model]
        if not episode.ok:  # its reward is then 0
            errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
            return Episode(error=f"{errors[0].type}: {errors[0].message}" if errors else "Failed: no cause")
        traces = [trace for trace in episode.traces if trace.agent.name == self._seat]
        if len(traces) != 1:
            raise DistaffError(f"the seat '{self._seat}' ran {len(traces)} times, but needs one reward")
        parts = {name: reward.value for name, reward in traces[0].rewards.items() if reward is not None}
        if not parts:
            return Episode(error="NoReward: the task recorded none")
        return Episode(parts=parts, metrics=dict(traces[0].metrics))

    async def score_group(self, episodes: list[Episode]) -> list[Any]:
        return [episode.reward for episode in episodes]


def _run_locally(name: str, seat: str, agent: Any, given: dict[str, Any], allow_remote: bool) -> None:
    """Replace a seat's defaults, which are a shell for the model in a vendor's sandbox."""
    loaders = _v1(".utils.loaders")
    harness = agent.harness.id if agent.harness else loaders.default_harness_id(name)
    if "harness" not in given and (harness == "null" or (harness == "bash" and not agent.harness)):
        given["harness"] = {"id": (harness := HARNESS)}
    if "runtime" in given or ("runtime" in agent.model_fields_set and _is_local(agent.runtime)):
        return
    if not loaders.harness_class(harness).EXECUTES_CODE:
        given["runtime"] = {"type": "subprocess"}
    elif not allow_remote:
        raise DistaffError(
            f"the harness '{harness}' runs the model's commands. Choose where, as in "
            f"`env.options: {{{seat}: {{runtime: {{type: docker}}}}}}`"
        )


def _is_local(runtime: Any) -> bool:
    return bool(_v1(".runtimes").runtime_is_local(runtime))


def _refuse_remote(config: BaseModel, options: dict[str, Any]) -> None:
    for key, section in _sections(config, "env.options"):
        if isinstance(section, _v1(".clients").BaseClientConfig):
            check_endpoint(key, section.base_url, options)
        elif key.endswith(".runtime") and not _is_local(section):
            kind = section.type
            raise DistaffError(f"{key} is in the cloud ({kind}). Choose another, or set env.allow_remote")


def _sections(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each section of a config, at any depth, with its dotted key."""
    if isinstance(value, BaseModel):
        yield key, value
    if isinstance(value, BaseModel | dict | list):
        for name, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _sections(item, f"{key}.{name}")
