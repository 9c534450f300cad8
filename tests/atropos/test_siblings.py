"""When a group of an Atropos environment fails, its other members stop sampling."""

import asyncio

import pytest

from envlib.atropos import APIServerConfig, BaseEnv, BaseEnvConfig, siblings
from envlib.env.runner import EnvRunner
from tests.support import group_from, scripted


class Items(BaseEnv):
    async def get_next_item(self):
        return "item"


@pytest.mark.parametrize("ending", ["KeyError", "TimeoutError", "cancelled"])
async def test_every_member_has_cleaned_up_before_the_item_ends(ending):
    events, all_started = [], asyncio.Event()

    class Waiting(Items):
        async def collect_trajectory(self, item):
            events.append("started")
            if (member := len(events)) == 3:
                all_started.set()
                if ending == "KeyError":
                    raise KeyError("tool")
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01 * member)
                events.append("stopped")

        async def cleanup(self):
            events.append("cleanup")

    config = BaseEnvConfig(group_size=3, worker_timeout=0.05 if ending == "TimeoutError" else 0)
    job = asyncio.create_task(group_from(EnvRunner(Waiting(config), 0, 1), 0))
    await all_started.wait()
    if ending == "cancelled":
        job.cancel()
    await asyncio.wait([job])
    assert job.cancelled() if ending == "cancelled" else job.result().errors[0].startswith(ending)
    assert events[3:] == ["stopped"] * (2 if ending == "KeyError" else 3) + ["cleanup"]


async def test_a_member_that_ignores_its_cancellation_does_not_hold_up_the_failure(monkeypatch):
    monkeypatch.setattr(siblings, "CLEANUP_SECONDS", 0.01)
    release = asyncio.Event()

    async def stubborn():
        try:
            await release.wait()
        finally:
            await release.wait()

    async def broken():
        raise KeyError("tool")

    with pytest.raises(KeyError):
        await siblings.gather_or_cancel([stubborn(), broken()])
    release.set()


async def test_members_that_a_hook_gathers_itself_stop_and_a_background_worker_goes_on(tiny_folder):
    failed, tasks = asyncio.Event(), []

    class Gathering(Items):
        async def sample(self):
            await failed.wait()
            await self.server.tokens_and_logprobs_completion(input_ids=[5], max_tokens=2)

        async def member(self, index):
            if not index:
                raise KeyError("tool")
            await self.sample()

        async def collect_trajectories(self, item):
            tasks.extend(map(asyncio.create_task, [self.sample(), *map(self.member, range(3))]))
            await asyncio.gather(*tasks[1:])

    with scripted(tiny_folder, lambda prompt: "fox") as (url, requests):
        runner = EnvRunner(Gathering(BaseEnvConfig(), [APIServerConfig(base_url=url)]), 0, 1)
        assert (await group_from(runner, 0)).errors == ["KeyError: 'tool'"]
        failed.set()
        await asyncio.wait(tasks)
    assert ([task.cancelled() for task in tasks], len(requests)) == ([False, False, True, True], 1)
