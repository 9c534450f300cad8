"""Whatever an episode raises or reports, it costs at most that episode."""

import asyncio
import itertools
import json
import logging
import signal
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from envlib import BaseEnv, BaseEnvConfig, Episode, Unreachable, open_journal
from envlib.commands.page import write_page
from envlib.commands.score import score
from envlib.env.isolation.containment import contain
from envlib.runtime.warn_once import warn_once
from envlib.types.serialization import SerializedGroup
from tests.support import finished, group_from, json_lines, runner_for, scripted


@pytest.fixture(scope="module")
def url(tiny_folder):
    with scripted(tiny_folder, lambda prompt: "a") as (url, _):
        yield url


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


async def throw(error):
    raise error


async def executes(code):
    exec(compile(code, "program", "exec"), {})


async def in_a_task_group(work):
    async with asyncio.TaskGroup() as jobs:
        jobs.create_task(work)
        jobs.create_task(asyncio.sleep(999))


async def awaits_a_cancelled_task():
    (tool := asyncio.create_task(asyncio.sleep(999))).cancel()
    await tool


async def cancels_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(999)


async def recurses():
    await recurses()


FAULTS = [
    ("SystemExit", lambda: executes("raise SystemExit(0)")),
    ("SystemExit", lambda: asyncio.to_thread(sys.exit, 3)),
    ("SystemExit", lambda: asyncio.create_task(throw(SystemExit()))),
    ("SystemExit", lambda: asyncio.wait_for(throw(SystemExit()), 99)),
    ("SystemExit", lambda: in_a_task_group(throw(SystemExit()))),
    ("KeyboardInterrupt", lambda: executes("raise KeyboardInterrupt")),
    ("KeyboardInterrupt", lambda: asyncio.gather(executes("raise KeyboardInterrupt"))),
    ("KeyboardInterrupt", lambda: asyncio.to_thread(asyncio.run, executes("raise KeyboardInterrupt"))),
    ("CancelledError", awaits_a_cancelled_task),
    ("CancelledError", cancels_itself),
    ("GeneratorExit", lambda: throw(GeneratorExit())),
    ("BaseException", lambda: throw(BaseException())),
    ("KeyError", lambda: in_a_task_group(throw(KeyError()))),
    ("RecursionError", recurses),
    ("RuntimeError", lambda: asyncio.to_thread(next, iter([]))),
    ("Unprintable", lambda: throw(Unprintable())),
]


@pytest.mark.parametrize("hook", ["rollout", "collect_trajectory", "collect_trajectories"])
async def test_anything_that_a_hook_raises_is_one_counted_error(url, hook):
    pending = []

    async def run(self, task, policy=None):
        if pending:
            await pending.pop()()
        if hook == "rollout":
            await policy.chat("hi")
            return Episode(reward=1)
        return {"tokens": [5, 6], "masks": [-100, 6], "scores": torch.ones(1)}, []

    cls = type("Faulty", (BaseEnv,), {hook: run, "tasks": lambda self, split: ["q"]})
    runner = await runner_for(cls, url, group_size=2, max_error_share=1)
    for cause, fault in FAULTS:
        pending.append(fault)
        group = await group_from(runner, 0)
        kept = [] if hook == "collect_trajectories" else [1]
        assert ([error.partition(":")[0] for error in group.errors], group.scores) == ([cause], kept)


async def test_score_reports_each_failure_of_the_grader_in_its_row(tmp_path, capsys):
    class Grader(BaseEnv):
        def all_tasks(self):
            return [{"id": np.int64(100 + n), "n": n} for n in range(len(FAULTS) + 2)]

        async def grade(self, task, output):
            if task["n"] < len(FAULTS):
                await FAULTS[task["n"]][1]()
            return 1.0 if task["n"] == len(FAULTS) else Episode(reward=np.float32(0.5), metrics={"x": None})

    rows = [json.dumps({"id": 100 + n, "output": ""}) for n in range(len(FAULTS) + 2)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    await score(await runner_for(Grader, max_error_share=1), str(path))
    *failed, last = map(json.loads, capsys.readouterr().out.splitlines())
    causes = [line["error"].partition(":")[0] for line in failed]
    assert causes == [*(cause for cause, _ in FAULTS), "DistaffError"]
    assert (last["reward"], last["metrics"]) == (0.5, {})


async def test_a_real_cancellation_passes_even_if_the_code_swallows_it():
    started = asyncio.Event()

    async def swallows():
        try:
            started.set()
            await asyncio.sleep(999)
        except asyncio.CancelledError:
            return 1.0

    job = asyncio.create_task(BaseEnv(BaseEnvConfig()).episode_runner.attempt(swallows))
    await started.wait()
    job.cancel()
    await asyncio.wait([job])
    assert job.cancelled()


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGUSR1]])
def test_a_real_ctrl_c_stops_the_command(signals):
    async def interrupted():
        for number in signals:
            signal.raise_signal(number)
        await asyncio.sleep(0)

    # The launcher gives its other stop signals Python's handler, for which SIGUSR1 stands here.
    handlers = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGUSR1)}
    try:
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(contain(interrupted))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def test_a_program_that_raises_keyboard_interrupt_leaves_the_exit_status_alone():
    script = "import contextlib, envlib.runtime.errors as errors\n"
    script += "with errors.command(), contextlib.suppress(KeyboardInterrupt): exec('raise KeyboardInterrupt')"
    assert finished(sys.executable, "-c", script) == (0, "")


async def test_a_service_that_is_down_ends_the_command_from_inside_a_task_group():
    with pytest.raises(Unreachable):
        await BaseEnv(BaseEnvConfig()).episode_runner.attempt(lambda: in_a_task_group(throw(Unreachable())))


ONES = [True, np.True_, np.float16(1), np.int8(1), np.ones((1, 1)), Decimal(1), Fraction(1)]
ONES += [torch.ones((), requires_grad=True) * 1, torch.ones(1, dtype=torch.bfloat16), torch.tensor(True)]
NOT_NUMBERS = ["1", "", [], [1], b"1", 1j, np.str_("1"), np.ones(2), torch.ones(0), np.ma.masked]
NOT_NUMBERS += [float("inf"), np.float32("-inf"), 10**400, 1e30]


async def test_a_number_of_any_type_becomes_a_float():
    env = BaseEnv(BaseEnvConfig())
    for one in ONES:
        episode = Episode(reward=one, metrics={np.int64(7): one})
        await env.wandb_log({"own": one})
        values = [episode.reward, episode.metrics["7"], env.episode_runner.logged_metrics.pop("own")]
        assert [(type(value), value) for value in values] == [(float, 1)] * 3


def test_a_bad_reward_is_an_error_and_a_bad_metric_is_left_out_with_one_warning(monkeypatch):
    warned = []
    monkeypatch.setattr(
        logging.getLogger("distaff"), "warning", lambda _, text: warned.append(text.split("'")[1])
    )
    warn_once.cache_clear()
    for value in [*NOT_NUMBERS, float("nan")]:
        with pytest.raises(ValueError, match="finite number"):
            Episode(reward=value)
        metrics = {"bad": value, "none": None, "nan": torch.tensor(float("nan")), "good": 2}
        assert Episode(reward=0, metrics=metrics).metrics == {"good": 2}
    assert warned == ["bad"]


async def test_what_an_episode_reports_is_fixed_when_it_ends(url):
    numbers, metrics = itertools.count(), {}

    class Sharing(BaseEnv):
        def tasks(self, split):
            return ["q"]

        async def rollout(self, task, policy):
            await policy.chat([message := {"role": "user", "content": "asked"}])
            message["content"] = "edited"
            episode = Episode(reward=1, metrics=metrics)
            metrics["number"] = next(numbers)
            return episode

    group = await group_from(await runner_for(Sharing, url, group_size=3), 0)
    assert (group.metrics, [chat[0]["content"] for chat in group.messages]) == ({"number": 1}, ["asked"] * 3)


async def test_odd_text_and_values_survive_every_writer(url, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "distaff")  # xdist cannot send a captured log that has a surrogate
    half, escaped, turns = "a\ud83d", r"a\ud83d", itertools.count()

    class Odd(BaseEnv):
        def tasks(self, split):
            return [{"id": np.int64(9)}]

        async def rollout(self, task, policy):
            await policy.chat([{"role": "user", "content": "hi", half: [half, np.int64(1), b"\xff", ...]}])
            if (turn := next(turns)) == 0:
                raise ValueError(half)
            if turn == 1:
                return Episode(error=half)
            return Episode(reward=np.float32(1), metrics={half: 1}, output=half, answer=np.int64(4))

    runner = await runner_for(Odd, url, group_size=3)
    (posted,) = await runner.serialized_groups(0)
    group = SerializedGroup.read(posted.to_bytes()).group()
    assert (sorted(group.errors), group.metrics) == ([f"ValueError: {escaped}", escaped], {escaped: 1})
    sent = "a\ufffd"  # a message is recorded as the model got it
    assert group.model_dump(mode="json")["messages"][0][0][sent] == [sent, 1, r"b'\xff'", "Ellipsis"]
    write_page(tmp_path / "page.html", half, [group], 1, runner.env.tokenizer)
    assert f"<h1>{escaped}" in (tmp_path / "page.html").read_text()
    with open_journal(tmp_path / "saved.jsonl", {}) as runner.episodes.journal:
        assert (await runner.evaluation())["reward"] == 1
    assert (
        json_lines(tmp_path / "saved.jsonl")[0].items() >= {"id": 9, "output": escaped, "answer": 4}.items()
    )
