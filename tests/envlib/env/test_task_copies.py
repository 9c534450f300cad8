"""Each episode has its own copy of the task, and what cannot or must not be copied stays shared."""

import asyncio
import copy
import enum
import logging
import threading
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from pydantic import BaseModel

from envlib import BaseEnv, BaseEnvConfig, Episode, Spool
from envlib.env.isolation import task_copies
from tests.support import group_from, runner_for, scripted


class Plain:
    def __init__(self, moves, extra=None):
        self.moves, self.extra = moves, extra


class Slotted:
    __slots__ = ("extra", "moves")
    __init__ = Plain.__init__


@dataclass(frozen=True)
class Frozen:
    moves: list
    extra: object


class Model(BaseModel):
    moves: list
    extra: object


Pair = namedtuple("Pair", "moves extra")
Colour = enum.Enum("Colour", "RED")


@pytest.fixture
def env():
    return BaseEnv(BaseEnvConfig())


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    monkeypatch.setattr(task_copies.log, "warning", lambda text, *args: logged.append(text % args))
    return logged


@pytest.mark.parametrize("kind", [Plain, Slotted, Frozen, Model, Pair, SimpleNamespace])
def test_data_is_copied_around_what_stays_shared(env, kind, tmp_path):
    env.judge = Plain([])
    with (tmp_path / "file").open("w") as file, httpx.Client() as client:
        resources = [threading.Lock(), file, client, asyncio.Semaphore(), Plain([], asyncio.Lock())]
        resources += [torch.nn.Linear(1, 1), (n for n in [1])]
        constants = [env, env.judge, Spool().put("text"), object(), Colour.RED, logging.getLogger(), len]
        for extra in [*resources, *constants, np.frombuffer(b"read only", np.uint8)]:
            task = kind(moves=[{"to": [1]}], extra=extra)
            mine = env.episode_runner.copy_task(task)
            mine.moves[0]["to"].append(2)
            assert (type(mine), task.moves, mine.extra is extra) == (kind, [{"to": [1]}], True), extra


def test_a_copy_equals_deepcopy_and_keeps_aliases_and_cycles(env, warnings):
    ids = list(range(1000))
    task = {"ids": ids, "again": (ids,), "by": defaultdict(list, a=[{1}]), "raw": bytearray(b"x")}
    assert env.episode_runner.copy_task(task) == copy.deepcopy(task)
    task |= {"self": task, "array": np.zeros(2), "tensor": torch.zeros(2), "game": Plain([])}
    mine = env.episode_runner.copy_task(task)
    assert mine["self"] is mine and mine["again"][0] is mine["ids"]
    assert [key for key in task if mine[key] is task[key]] == warnings == []
    assert mine["game"].moves is not task["game"].moves


def test_a_long_list_is_not_copied_element_by_element(env, monkeypatch):
    visits, visit = [], task_copies._CopyPlan._visit
    monkeypatch.setattr(task_copies._CopyPlan, "_visit", lambda *args: visits.append(1) or visit(*args))
    task = Frozen(list(range(10_000)), [Spool().put("text")] * 10_000)
    plan = task_copies._CopyPlan(env, task)
    assert plan.memo[id(task.moves)] == task.moves and len(visits) < 10


def test_a_task_that_is_a_key_by_identity_is_still_found(env, warnings):
    task = Plain([])
    env.answers = {task: 42}
    assert [env.answers[env.episode_runner.copy_task(task)] for _ in range(2)] == [42, 42]
    assert len(warnings) == 1 and "share its Plain" in warnings[0]


def test_a_task_that_cannot_be_copied_is_shared_with_a_warning(env, warnings):
    task = {"weights": torch.ones(1, requires_grad=True) * 2}
    assert env.episode_runner.copy_task(task) is task
    assert len(warnings) == 1 and "RuntimeError" in warnings[0]


class Counting(BaseEnv):
    def tasks(self, split):
        return [{"seen": []}]

    async def grade(self, task, output):
        task["seen"].append(output)
        return Episode(reward=len(task["seen"]))


class ByRollout(Counting):
    async def rollout(self, task, policy):
        await policy.chat("hi")
        return await self.grade(task, "x")


class BySequence(Counting):
    async def collect_trajectory(self, item):
        return {"tokens": [5, 6], "masks": [-100, 6], "scores": (await self.grade(item, "x")).reward}, []


class ByGroup(Counting):
    async def collect_trajectories(self, item):
        reward = (await self.grade(item, "x")).reward
        return {"tokens": [[5, 6]] * 2, "masks": [[-100, 6]] * 2, "scores": [reward] * 2}, []


@pytest.mark.parametrize("cls", [ByRollout, BySequence, ByGroup])
async def test_no_hook_changes_the_stored_tasks(tiny_folder, cls):
    with scripted(tiny_folder, lambda prompt: "a") as (url, _):
        runner = await runner_for(cls, url, group_size=2)
        assert [(await group_from(runner, ticket)).scores for ticket in (0, 0, 1)] == [[1, 1]] * 3
        if cls is ByRollout:
            assert [(await runner.evaluation())["reward"] for _ in range(2)] == [1, 1]
    await runner.episodes.grade(runner.env.cached_tasks("eval")[0], "x")
    assert runner.env.all_tasks() == [{"seen": []}] * 2
