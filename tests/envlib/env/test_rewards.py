"""Rewards that compare episodes, have parts or belong to players, and calls that are not trained."""

import itertools

import numpy as np
import pytest

from envlib import BaseEnv, BaseEnvConfig, Episode, ScriptedPolicy
from envlib.commands.cli import _with_flags
from envlib.runtime.pretrained import load_tokenizer
from tests.support import runner_for, scripted
from trainer.batching.samples import training_samples


def env_with(rollout, **hooks):
    """`rollout` also gets the number of its episode."""
    numbers = itertools.count()
    members = {"tasks": lambda *_: ["task"], "rollout": lambda _, __, policy: rollout(policy, next(numbers))}
    return type("Env", (BaseEnv,), members | hooks)


async def groups_from(url, rollout, hooks=(), **settings):
    runner = await runner_for(env_with(rollout, **dict(hooks)), url, **{"group_size": 4} | settings)
    return await runner.groups(0)


def trained_texts(folder, group):
    return [load_tokenizer(folder).decode([n for n in mask if n != -100]) for mask in group.masks]


async def votes(policy, number):
    await policy.chat(f"{'aab-'[number % 4]} please")
    if number % 4 == 3:
        raise KeyError("tool")
    return Episode(metrics={"number": number})


async def majority(self, task, episodes):
    assert [(e.reward, e.metrics["number"] % 4) for e in episodes] == [(None, 0), (None, 1), (None, 2)]
    outputs = [episode.output for episode in episodes]
    return np.array([outputs.count(output) > 1 for output in outputs])


async def test_score_group_sees_the_finished_episodes_and_gives_their_rewards(url, tiny_folder):
    (group,) = await groups_from(url, votes, {"score_group": majority})
    assert (trained_texts(tiny_folder, group), group.scores) == (["a", "a", "b"], [1, 1, 0])
    assert group.errors == ["KeyError: 'tool'"]
    assert (group.model_dump()["format"], {"parts", "player"} & group.model_dump().keys()) == (1, set())


async def test_evaluation_asks_score_group_only_for_episodes_without_a_reward(url):
    settings = {"eval_samples": 4, "eval_temperature": 1}
    runner = await runner_for(env_with(votes, score_group=majority), url, **settings)
    assert (await runner.evaluation())["reward"] == pytest.approx(2 / 3)

    async def rewarded(policy, number):
        await policy.chat("a b")
        return Episode(reward=0.25)

    runner = await runner_for(env_with(rewarded, score_group=majority), url, **settings)
    assert (await runner.evaluation())["reward"] == 0.25


@pytest.mark.parametrize(
    "scores",
    [[1, 0], [1, 0, 0, 0], None, "abc", [1, None, 0], [1, float("nan"), 0], [1, {}, 0], SystemExit()],
)
async def test_a_failed_score_group_is_an_error_for_each_episode_and_never_a_reward(url, scores):
    async def score_group(self, task, episodes):
        if isinstance(scores, SystemExit):
            raise scores
        return scores

    (group,) = await groups_from(url, votes, {"score_group": score_group})
    assert (group.scores, len(group.errors)) == ([], 4)


async def test_an_episode_needs_a_reward_if_there_is_no_score_group(url):
    (group,) = await groups_from(url, votes)
    assert (group.scores, sum("neither a reward" in error for error in group.errors)) == ([], 3)


async def game(policy, number):
    await policy.agent("white").chat("white moves")
    await policy.chat("referee speaks", train=False)
    if number:  # the first game is over before black moves
        await policy.agent("black").chat("black moves")
        await policy.agent("white").complete("x\nagain and")
    if number == 3:
        raise KeyError("board")
    return Episode(rewards={"white": 10 + number, "black": -number})


async def test_each_player_has_its_own_tokens_rewards_and_baseline(url, tiny_folder):
    white, black = await groups_from(url, game)
    assert (white.key, black.key, white.errors, black.errors) == ("0.1", "0", [], ["KeyError: 'board'"])
    assert trained_texts(tiny_folder, white) == ["white", "white", "again", "white", "again"]
    assert trained_texts(tiny_folder, black) == ["black", "black"]
    assert (white.metrics, black.metrics) == ({"reward/white": 11}, {"reward/black": -1.5})
    assert (white.player, black.player, white.parts, white.model_dump()["format"]) == (
        "white",
        "black",
        None,
        5,
    )
    samples = training_samples([white, black], "dr_grpo", "token")
    assert [sample.advantage for sample in samples] == [-1, 0, 0, 1, 1, 0.5, -0.5]


async def test_players_draw_different_seeds_and_are_evaluated_by_name(tiny_folder):
    async def rollout(policy, number):
        for player in (policy.agent("a"), policy.agent("b"), policy.agent("a")):
            await player.chat("go")
        return Episode(rewards={"a": 1, "b": 0})

    with scripted(tiny_folder, lambda prompt: "x") as (address, requests):
        metrics = await (await runner_for(env_with(rollout), address)).evaluation()
    assert (metrics["reward"], metrics["reward/a"], metrics["reward/b"]) == (0.5, 1, 0)
    assert len({request["seed"] for request in requests}) == 3


@pytest.mark.parametrize(
    ("caller", "message"),
    [
        (lambda p: p.agent("whtie"), "player 'whtie' made calls"),
        (lambda p: p, "the policy itself made calls"),
    ],
)
async def test_calls_without_a_reward_are_an_error(url, caller, message):
    async def rollout(policy, number):
        await caller(policy).chat("a b")
        return Episode(rewards={"white": 1})

    (group,) = await groups_from(url, rollout)
    assert (group.scores, message in group.errors[0]) == ([], True)


async def test_an_untrained_call_leaves_the_sequence_around_it_whole():
    policy = ScriptedPolicy(["mine", "theirs", "white"])
    await policy.chat("q")
    assert (await policy.chat("r", train=False)).text == "theirs"
    assert ([trace.messages[-1]["content"] for trace in policy.traces()], policy.last_text) == (
        ["mine"],
        "mine",
    )
    assert ((await policy.agent("w").chat("s")).text, len(policy.prompts), len(policy.traces())) == (
        "white",
        3,
        1,
    )


async def in_parts(policy, number):
    await policy.chat(f"{'q' * (number + 1)} b")
    return Episode(parts={"correct": number % 2, "format": np.float32(0.5)})


async def test_parts_are_weighted_and_logged_and_length_is_penalised_only_in_training(url):
    shaping = {"weights": {"format": 4}, "length_penalty": 0.125}
    runner = await runner_for(env_with(in_parts), url, group_size=2, shaping=shaping)
    (group,) = await runner.groups(0)
    assert group.scores == [2 - 0.125, 3 - 0.25]
    assert group.metrics == {"reward/correct": 0.5, "reward/format": 0.5, "length_penalty": 0.1875}
    assert group.parts == [{"correct": n, "format": 2, "length_penalty": -0.125 * (n + 1)} for n in (0, 1)]
    assert (await runner.evaluation())["reward"] == 2


async def test_a_weight_for_a_part_that_does_not_exist_is_an_error(url):
    (group,) = await groups_from(url, in_parts, shaping={"weights": {"fromat": 1}})
    assert (group.scores, "names 'fromat'" in group.errors[0]) == ([], True)


@pytest.mark.parametrize("other", [{"reward": 2}, {"rewards": {"a": 1}}, {"error": "Crash: x"}])
def test_an_episode_has_one_kind_of_reward(other):
    with pytest.raises(ValueError, match="an episode has"):
        Episode(parts={"a": 1}, **other)


async def test_a_truncated_episode_stays_in_the_baseline_and_gets_no_advantage(inference_url):
    async def rollout(policy, number):
        await policy.chat("hello", max_tokens=2)
        policy.recorded[0].truncated = number == 2
        return Episode(reward=number**2)

    for mask, last in [(True, 0), (False, 7 / 3)]:
        groups = await groups_from(inference_url, rollout, group_size=3, shaping={"mask_truncated": mask})
        advantages = [sample.advantage for sample in training_samples(groups, "dr_grpo", "token")]
        assert advantages == pytest.approx([-5 / 3, -2 / 3, last])


async def test_an_environments_own_key_named_shaping_keeps_its_meaning(url):
    class Config(BaseEnvConfig):
        shaping: bool = True

    (group,) = await groups_from(url, in_parts, {"env_config_cls": Config}, group_size=2)
    assert group.scores == [0.5, 1.5]


def test_a_flag_changes_one_key_of_the_shaping():
    entry, flags = {"shaping": {"weights": {"a": 2}}}, {"shaping.length_penalty": "1", "group_size": "2"}
    assert _with_flags(entry, flags) == {
        "shaping": {"weights": {"a": 2}, "length_penalty": "1"},
        "group_size": "2",
    }
