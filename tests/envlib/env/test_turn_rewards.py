"""Rewards for single turns: from `rollout` to each token's advantage, and to the gradient."""

import asyncio
import json
import statistics

import numpy as np
import pytest
import torch

from envlib import Episode, ScoredDataGroup
from envlib.types.serialization import SerializedGroup
from tests.envlib.env.test_rewards import env_with, groups_from
from tests.support import awkward_groups, runner_for, tuned_model
from tests.trainer.test_custom_algorithms import written_out
from tests.trainer.test_learner import error, gradient
from trainer.batching.samples import training_samples

TURNS = [[1, 0], [0, 1], [0, 0, 3], []]


async def plays(policy, number):
    """The first two calls continue one sequence, with no token between them, and the third starts another."""
    first = await policy.chat("a please")
    await policy.chat("opponent", train=False)
    await policy.complete(first.prompt_ids + first.token_ids)
    if number % 4 == 2:
        await policy.chat("b please")
    return Episode(reward=10.0 * (number % 4 == 3), turn_rewards=np.array(TURNS[number % 4]))


@pytest.mark.parametrize("discount", [1, 0.5, 0])
async def test_a_turn_is_credited_with_the_final_reward_and_the_turn_rewards_from_there_on(url, discount):
    (group,) = await groups_from(url, plays)
    assert list(group.rewards().values()) == [1, 1, 3, 10]
    group = SerializedGroup.read(SerializedGroup.of(group).to_bytes()).group()
    returns = np.array([[1, 0, 0], [discount, 1, 0], [3 * discount**2, 3 * discount, 3], [10, 10, 10]])
    centred, lengths = (
        returns - returns.mean(0),
        [[n for n, _ in turns] for turns in group.turns_by_episode()],
    )
    expected = np.concatenate([np.repeat(centred[n, : len(own)], own) for n, own in enumerate(lengths)])
    samples = training_samples([group], "dr_grpo", "token", turn_discount=discount)
    assert list(map(len, lengths)) == [2, 2, 3, 2]
    assert np.concatenate([sample.advantage for sample in samples]) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 16}])
def test_the_gradient_is_the_formulas(settings):
    """Each sequence is one turn, and the last turn of every episode has a reward of 1."""
    groups = awkward_groups()
    for group in groups:
        last = {episode: index for index, episode in enumerate(group.episodes)}.values()
        group.turns = [
            [(sum(n != -100 for n in mask), float(i in last))] for i, mask in enumerate(group.masks)
        ]

    def formula(rewards, episode, new, rollout, lengths):
        (group,) = (group for group in groups if list(group.rewards().values()) == rewards)
        advantages = []
        for turn, length in enumerate(lengths):
            returns = [reward - (turn >= group.episodes.count(n)) for n, reward in enumerate(rewards)]
            advantages += [
                (returns[episode] - statistics.mean(returns)) / (statistics.stdev(returns) + 1e-6)
            ] * length
        return -torch.tensor(advantages) * new * (new.detach() - rollout).exp().clamp(max=2)

    assert error(gradient(tuned_model(), groups, **settings)[0], written_out(groups, formula)) < 1e-4


async def test_equal_totals_still_have_a_signal_if_the_turns_differ_and_only_such_groups_are_format_4(url):
    (differing,) = await groups_from(url, lambda policy, number: plays(policy, number % 2))
    (equal,) = await groups_from(url, lambda policy, number: plays(policy, 0))
    (plain,) = await groups_from(url, lambda policy, number: plays(policy, 3))
    assert (differing.has_signal(), equal.has_signal()) == (True, False)
    written = [json.loads(group.model_dump_json()) for group in (differing, plain)]
    assert [(fields["format"], "turns" in fields) for fields in written] == [(4, True), (1, False)]
    assert ScoredDataGroup.model_validate(written[0]).turns == differing.turns


async def test_each_player_has_its_own_turn_rewards_and_evaluation_adds_them(url):
    async def game(policy, number):
        for name in ("x", "o", "x"):
            await policy.agent(name).chat(f"{name} moves")
        return Episode(rewards={"x": 1, "o": 0}, turn_rewards={"x": [0.5, 0.25]})

    circles, crosses = sorted(await groups_from(url, game), key=lambda group: group.scores[0])
    assert (set(crosses.scores), set(circles.scores), circles.turns) == ({1.75}, {0}, None)
    assert [reward for _, reward in crosses.turns_by_episode()[0]] == [0.5, 0.25]
    assert (await (await runner_for(env_with(game), url)).evaluation())["reward"] == 0.875


async def test_turn_rewards_alone_are_a_reward_and_score_group_adds_to_them(url):
    async def rollout(policy, number):
        await policy.chat("a")
        return Episode(turn_rewards=[number])

    async def bonus(self, task, episodes):
        return [10] * len(episodes)

    assert (await groups_from(url, rollout))[0].scores == [0, 1, 2, 3]
    assert (await groups_from(url, rollout, {"score_group": bonus}))[0].scores == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("turn_rewards", "together", "message"),
    [
        ([1], False, "has 1 rewards for the policy itself, which made 2"),
        ({"x": [1]}, False, "for the player 'x', which made 0"),
        ([1, float("nan")], False, "ValueError"),
        ([1, None], False, "Error"),
        ([1, 2], True, "at the same time"),
    ],
)
async def test_turn_rewards_that_cannot_be_matched_are_an_error(url, turn_rewards, together, message):
    async def rollout(policy, number):
        calls = [policy.chat("a"), policy.chat("b")]
        await asyncio.gather(*calls) if together else [await call for call in calls]
        return Episode(reward=1, turn_rewards=turn_rewards)

    (group,) = await groups_from(url, rollout)
    assert not group.scores
    assert message in group.errors[0]


@pytest.mark.parametrize("turns", [[[(1, 0.0)]], [[(2, 1e40)]], [[(0, 1.0), (2, 0.0)]], [[(2, 0.0)], []]])
def test_posted_turns_must_divide_the_trained_tokens(turns):
    with pytest.raises(ValueError, match="turns"):
        ScoredDataGroup(tokens=[[5, 6, 7]], masks=[[-100, 6, 7]], scores=[0.0], turns=turns).check()
