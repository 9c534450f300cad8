"""Whole runs from Python and from the command line, with players, a loss, a teacher and evaluations."""

import contextlib
import json
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import distaff
from distaff.evaluate import evaluate
from envlib import BaseEnv, DistaffError
from envlib.runtime.user_code import pickled
from envlib.runtime.user_code.pickled import PickledCode
from envlib.runtime.user_code.sources import file_of, import_function
from envlib.storage.run_dir import checkpoint_step, list_checkpoints, read_metrics
from tests.distaff.test_run import alive, run, running
from tests.distaff.test_sft import weights
from tests.support import DISTAFF, TOY, embedded, finished, json_lines, save_tiny, wait_until

GAME = """
from envlib import BaseEnv, Episode

class Duel(BaseEnv):
    def tasks(self, split):
        return range(100) if split == "train" else range(100, 104)

    async def rollout(self, task, policy):
        first = await policy.agent("a").chat(f"task {task}", max_tokens=4)
        second = await policy.agent("b").chat(first.text, max_tokens=4)
        third = await policy.agent("a").chat(second.text, max_tokens=4)
        won = float(max(first.token_ids) > max(second.token_ids))
        return Episode(rewards={"a": won, "b": 1 - won}, turn_rewards={"a": [0, third.token_ids[0] / 300]})

def loss(inputs):
    pull = (inputs.logprobs - inputs.teacher_logprobs) ** 2
    return -inputs.advantages * inputs.logprobs + 0.01 * pull
"""
# This is given to Python on its standard input, so that, as in a notebook, its class has no file.
NOTEBOOK = """
import asyncio, json, sys
import distaff
from envlib import BaseEnv, BaseEnvConfig, Episode, run_in_process

class Settings(BaseEnvConfig):
    max_tokens: int = 6
    group_size: int = 4
    eval_tasks: int = 2

def capitals(text):
    return SCALE * sum("A" <= letter <= "Z" for letter in text)

class Shout(BaseEnv):
    env_config_cls = Settings

    def tasks(self, split):
        return range(100) if split == "train" else range(100, 120)

    async def rollout(self, task, policy):
        reply = await policy.chat(f"task {task}")
        reward = await run_in_process(capitals, reply.text, timeout=60)
        return Episode(reward=reward, metrics={"scale": SCALE})

async def cell():  # a notebook's cells run inside an event loop
    global SCALE
    trainer = {"steps": 2, "groups_per_step": 2, "loss": lambda inputs: -inputs.advantages * inputs.logprobs}
    config = {"model": sys.argv[1], "trainer": trainer}
    SCALE = 2
    result = distaff.run(config, env=Shout)
    print("RESULT", json.dumps([str(result.run_dir), result.metrics]), flush=True)
    SCALE = 3
    try:
        distaff.run(config, env=Shout, overrides={"trainer.steps": 9999, "trainer.checkpoint_every": 9999})
    except KeyboardInterrupt:
        print("INTERRUPTED", flush=True)

asyncio.new_event_loop().run_until_complete(cell())
"""


@pytest.mark.parametrize(
    ("served", "settings"),
    [
        (False, []),
        pytest.param(False, ["trainer.ranks=2", "trainer.lora_rank=4"], marks=pytest.mark.long),
        pytest.param(True, ["trainer.ranks=2", "trainer.kl_coef=0.01"], marks=pytest.mark.long),
    ],
)
def test_a_killed_run_with_players_a_loss_and_a_teacher_ends_as_an_unbroken_one(config, served, settings):
    (config.parent / "game.py").write_text(GAME)
    teacher = save_tiny(config.parent / "teacher", "qwen3", seed=1)
    with embedded(teacher) if served else contextlib.nullcontext() as url:
        settings = [*settings, f"teacher.base_url={url}" if served else f"teacher.model={teacher}"]
        settings += ["env={type: game.py, group_size: 4}", "trainer.loss=game.py:loss", "trainer.steps=12"]
        settings += ["trainer.checkpoint_every=2", "trainer.learning_rate=1e-3"]
        status, output, expected = run(config, *settings, run_dir="unbroken")
        assert status == 0, output
        with running(config, *settings, step=3) as (launcher, children):
            launcher.kill()
            wait_until(lambda: not alive(children))
        assert checkpoint_step(list_checkpoints(config.parent / "run")[-1]) < 12
        status, output, lines = run(config, *settings)
    assert status == 0, output
    assert {line["train/groups"] for line in lines[1:]} == {4}
    kept = [json_lines(path) for path in sorted(config.parent.glob("run/held_out/*/duel.jsonl"))]
    assert [(header["step"], header["metrics"]["reward"], len(episodes)) for header, *episodes in kept] == [
        (line["step"], line["eval/duel/reward"], 4) for line in lines if "time/eval" in line
    ]
    for name in ("train/teacher_kl", "train/duel/reward/a"):
        assert [line[name] for line in lines[1:]] == pytest.approx(
            [line[name] for line in expected[1:]], abs=1e-4
        )
    torch.testing.assert_close(
        weights(config.parent / "run"), weights(config.parent / "unbroken"), rtol=0, atol=1e-5
    )


def test_a_notebooks_class_trains_in_a_sweep_stops_cleanly_and_can_be_evaluated_later(tmp_path, tiny_folder):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-", tiny_folder], cwd=tmp_path, **options) as kernel:
        try:
            kernel.stdin.write(NOTEBOOK)
            kernel.stdin.close()
            second = tmp_path / "runs/shout-2"
            wait_until(lambda: len(json_lines(second / "metrics.jsonl")) > 2 or kernel.poll() is not None)
            assert kernel.poll() is None, kernel.stdout.read()
            children = dict(enumerate(psutil.Process(kernel.pid).children(recursive=True)))
            kernel.send_signal(signal.SIGINT)
            output = kernel.stdout.read()
        finally:
            kernel.kill()
    assert "INTERRUPTED" in output
    wait_until(lambda: not alive(children), 10)
    assert checkpoint_step(list_checkpoints(second)[-1]) == read_metrics(second)[-1]["step"]
    run_dir, metrics = json.loads(output.partition("RESULT ")[2].splitlines()[0])
    assert (run_dir, metrics) == ("runs/shout", read_metrics(tmp_path / run_dir))
    assert [lines[1]["train/shout/scale"] for lines in (metrics, read_metrics(second))] == [2, 3]
    status, output = finished(
        DISTAFF, "eval", (tmp_path / run_dir).rename(tmp_path / "runs/renamed"), cwd=tmp_path
    )
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]).items() <= metrics[-1].items()


def test_what_cannot_be_sent_to_a_process_is_refused_before_a_run_begins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lock = threading.Lock()

    class Locked(BaseEnv):
        def tasks(self, split):
            return [lock]

    for arguments, message in [
        (({"model": "m"}, Locked), "Locked cannot be sent.*Create that in `setup`"),
        (({"model": "m"}, object()), "must be a subclass of BaseEnv"),
        (({"trainer": {"stpes": 1}},), "did you mean 'trainer.steps'"),
    ]:
        with pytest.raises(DistaffError, match=message):
            distaff.run(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_pickled_function_keeps_its_variables_and_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(pickled, "SOURCES", {})
    factor = 3

    def scaled(value):
        return factor * value

    spec = PickledCode(scaled).save(tmp_path)
    assert import_function(spec, "trainer.loss") is scaled
    monkeypatch.setattr(pickled, "_originals", {})  # as in another process
    factor = 4
    assert import_function(spec, "trainer.loss")(2) == 6
    assert "return factor * value" in file_of(spec.rpartition(":")[0]).read_text()


def test_the_best_checkpoint_is_kept_and_eval_repeats_its_metrics_and_keeps_its_episodes(config, capsys):
    """The best is the lowest reward, so that it is an early step."""
    trainer = {"steps": 8, "eval_every": 1, "keep_checkpoints": 1, "lora_rank": 8, "learning_rate": 0.02}
    trainer |= {"best_metric": "reward", "best_mode": "min"}
    overrides = {f"trainer.{key}": value for key, value in trainer.items()}
    overrides |= {
        "env.eval_samples": 4,
        "env.eval_temperature": 1,
        "env.pass_reward": 0.3,
        "env.skip_epochs": 1,
    }
    result = distaff.run(config, run_dir=config.parent / "run", overrides=overrides)
    best = min(result.metrics[1:], key=lambda line: line["eval/toy/reward"])
    assert list(map(checkpoint_step, list_checkpoints(result.run_dir))) == [best["step"], 8]
    assert "skipped/toy" in best

    def evaluated(step, *overrides):
        evaluate(result.run_dir, step, list(overrides))
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    metrics = evaluated("best")
    assert metrics == {key: value for key, value in best.items() if key.startswith(("eval/", "step"))}
    assert "eval/toy/pass@4" in metrics
    episodes = json_lines(result.run_dir / f"evaluations/step_{best['step']:06d}/toy.jsonl")
    assert len(episodes) == 32
    assert all(episode["messages"][-1]["content"] == episode["output"] for episode in episodes)
    assert evaluated(0, f"env={{type: {TOY}, name: other, eval_tasks: 3}}")["eval/other/tasks"] == 3
    for step, override, message in [
        (7, "seed=0", "no checkpoint of step 7"),
        (None, "trainer.steps=1", "no effect"),
    ]:
        with pytest.raises(DistaffError, match=message):
            evaluated(step, override)


SLOW = """
import asyncio, pathlib
from toy_env import Toy

class Slow(Toy):
    name = "toy"

    async def rollout(self, task, policy):
        lines = lambda: pathlib.Path("run/metrics.jsonl").read_text().count("\\n")
        began = lines()
        while not policy.training and began in (4, 5, 6) and lines() < 7:  # the evaluation of step 4
            await asyncio.sleep(0.05)
        return await super().rollout(task, policy)
"""


def test_training_goes_on_during_an_evaluation_for_as_many_steps_as_it_may(config):
    """The evaluation of step 4 ends only once step 6 has been trained."""
    (config.parent / "slow.py").write_text(SLOW)
    settings = ["max_staleness=1", "trainer.steps=9", "trainer.eval_every=4", "trainer.eval_staleness=2"]
    status, output, lines = run(config, *settings, "env.type=slow.py:Slow", "trainer.learning_rate=1e-4")
    assert status == 0, output
    staleness = {line["step"]: line["eval/staleness"] for line in lines if "eval/toy/reward" in line}
    assert {step: lag for step, lag in staleness.items() if step != 8} == {0: 0, 6: 2, 9: 0}


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"eval_staleness": 1}, "needs an asynchronous run"),
        ({"eval_staleness": 20}, "less than eval_every"),
        ({"eval_staleness": 1, "best_metric": "reward"}, "one checkpoint each"),
        ({"best_mode": "min"}, "needs best_metric"),
    ],
)
def test_an_evaluation_setting_that_cannot_hold_is_refused(trainer, message):
    with pytest.raises(DistaffError, match=message):
        distaff.run({"trainer": trainer})
