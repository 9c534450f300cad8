import itertools
import sys

import pytest
import torch
from fastapi import FastAPI

from distaff.environments import load_with_env_files, resolve_environments
from envlib import ScriptedPolicy
from envlib.storage.run_dir import read_metrics
from tests.support import ROOT, finished, group_from, runner_for, save_tiny, scripted, serving
from trainer.algorithms.registry import check_user_functions
from trainer.distributed.world import World
from trainer.workers import build_learner


def config_of(name, *overrides):
    return load_with_env_files(str(ROOT / f"examples/{name}.yaml"), list(overrides))


def example(name):
    (env,) = resolve_environments(config_of(name)).values()
    return env


def looks_it_up(chat):
    call = '<tool_call>{"name": "shelf_of", "arguments": {"item": "P-7"}}</tool_call>'
    return chat[-1]["content"] if "<tool_response>" in chat[-1]["content"] else call


@pytest.mark.parametrize(
    ("name", "task", "right", "wrong"),
    [
        ("maths", (2, 3), "2 + 3 = 5", "5 or 6"),
        ("cold_start", ("a", "b", "c"), "<answer>b</answer>", "b"),
        ("lookup", "P-7", looks_it_up, "shelf 1"),
        ("agent", ("apple", "tiger", "piano"), ["It is the piano.", "Piano"], "apple piano"),
    ],
)
async def test_an_example_rewards_the_right_answer_and_runs_on_a_real_model(
    name, task, right, wrong, inference_url
):
    env = (found := example(name)).cls(found.config)
    episodes = [
        await env.rollout(task, ScriptedPolicy(replies, training=False)) for replies in (right, wrong)
    ]
    assert [episode.reward for episode in episodes] == [1, 0]
    assert not set(env.tasks("train")) & set(env.tasks("eval"))
    group = await group_from(await runner_for(found.cls, inference_url, group_size=2), 0)
    assert (group.errors, len(group.rewards())) == ([], 2)


@pytest.mark.parametrize(
    ("moves", "winner"), [("21", "second"), ("111", "first"), ("2x", "first"), ("x", "second")]
)
async def test_the_game_rewards_the_player_who_takes_the_last_stone(moves, winner):
    env = (found := example("nim")).cls(found.config)
    episode = await env.rollout((3, 0), ScriptedPolicy(list(moves)))
    assert episode.rewards == {"first": 0, "second": 0} | {winner: 1}
    assert (await env.rollout((2, 0), ScriptedPolicy("2", training=False))).reward == 1


def test_the_files_of_a_loss_and_an_advantage_function_are_found_next_to_the_config():
    config = config_of("algorithm")
    assert config.trainer.loss == f"{ROOT}/examples/algorithm.py:reinforce"
    check_user_functions(config)


async def test_the_vote_rewards_the_majority_in_training_and_the_product_in_evaluation():
    env = (found := example("vote")).cls(found.config)
    episodes = [await env.rollout((2, 3), ScriptedPolicy(text)) for text in ("7", "It is 7.", "6", "?", "!")]
    assert await env.score_group((2, 3), episodes) == [1, 1, 0, 0, 0]
    assert await env.score_group((2, 3), episodes[3:]) == [0, 0]
    assert (await env.rollout((2, 3), ScriptedPolicy("6", training=False))).reward == 1.1
    assert not set(env.tasks("train")) & set(env.tasks("eval"))


@pytest.mark.parametrize(
    ("moves", "reward", "turns"), [("537", 1, [0, -0.2, 0]), ("x88", 0, [-0.2, 0, -0.2])]
)
async def test_a_guess_that_was_excluded_is_penalized_in_its_own_turn(moves, reward, turns):
    episode = await (found := example("guess")).cls(found.config).rollout(7, ScriptedPolicy(list(moves)))
    assert (episode.reward, episode.turn_rewards) == (reward, turns)


REPLIES = {
    "algorithm": [str(number) for number in range(40)],
    "distill": ["yes", "no"],
    "guess": list("13467"),
    "judged": ["Sorry.", "Go away.", "Sorry, that is on me."],
    "nim": list("1211x"),
    "vote": list("112"),
}


@pytest.mark.parametrize("name", REPLIES)
async def test_an_example_samples_a_batch_and_trains_on_it_with_its_own_settings(name, tiny_folder, tmp_path):
    """The models are tiny, and the replies are scripted so that their rewards differ."""
    judge, replies = FastAPI(), itertools.cycle(REPLIES[name])

    @judge.post("/v1/chat/completions")
    def verdict(body: dict):
        return {"choices": [{"message": {"content": "yes" if "Sorry" in str(body) else "no"}}]}

    with scripted(tiny_folder, lambda _: next(replies)) as (url, _), serving(judge) as judge_url:
        own = {
            "distill": [f"teacher.model={save_tiny(tmp_path, seed=1)}"],
            "judged": [f"env.judge_url={judge_url}/v1", "trainer.importance_low=0"],
        }
        config = config_of(name, f"model={tiny_folder}", *own.get(name, []))
        (env,) = resolve_environments(config).values()
        runner = await runner_for(env.cls, url, **dict(env.config))
        groups = [group for ticket in range(12) for group in await runner.groups(ticket)]
    assert not any(group.errors for group in groups)
    learner = build_learner(config, World(torch.device("cpu")), None)
    assert learner.step([group for group in groups if group.scores], 0)["train/grad_norm"] > 0


def test_the_sweep_trains_once_for_each_learning_rate(tiny_folder, tmp_path):
    status, output = finished(sys.executable, ROOT / "examples/sweep.py", tiny_folder, cwd=tmp_path)
    assert status == 0, output
    lines = [read_metrics(tmp_path / "runs" / name)[-1] for name in ("shout", "shout-2")]
    assert [(line["step"], line["train/learning_rate"]) for line in lines] == [(3, 1e-5), (3, 4e-5)]
