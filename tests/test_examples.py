import pytest

from distaff.environments import load_with_env_files, resolve_environments
from envlib import ScriptedPolicy
from tests.support import ROOT, group_from, runner_for
from trainer.algorithms.registry import check_user_functions


def example(name):
    (env,) = resolve_environments(load_with_env_files(str(ROOT / f"examples/{name}.yaml"), [])).values()
    return env


def looks_it_up(chat):
    call = '<tool_call>{"name": "shelf_of", "arguments": {"item": "P-7"}}</tool_call>'
    return chat[-1]["content"] if "<tool_response>" in chat[-1]["content"] else call


@pytest.mark.parametrize(
    ("name", "task", "right", "wrong"),
    [
        ("maths", (2, 3), "2 + 3 = 5", "5 or 6"),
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
    config = load_with_env_files(str(ROOT / "examples/algorithm.yaml"), [])
    assert config.trainer.loss == f"{ROOT}/examples/algorithm.py:reinforce"
    check_user_functions(config)


async def test_the_vote_rewards_the_majority_in_training_and_the_product_in_evaluation():
    env = (found := example("vote")).cls(found.config)
    episodes = [await env.rollout((2, 3), ScriptedPolicy(text)) for text in ("7", "It is 7.", "6", "?", "!")]
    assert await env.score_group((2, 3), episodes) == [1, 1, 0, 0, 0]
    assert await env.score_group((2, 3), episodes[3:]) == [0, 0]
    assert (await env.rollout((2, 3), ScriptedPolicy("6", training=False))).reward == 1.1
    assert not set(env.tasks("train")) & set(env.tasks("eval"))
