import logging
import random

import pytest

from envlib.config import RunConfig
from envlib.types.protocol import Batch, Outcome
from tests.support import group_of
from trainer.early_stop import RewardHistory, explain_empty_batch, explain_last_step
from trainer.monitoring.metrics import MetricsLog, batch_metrics


def no_signal(reward):
    return Outcome(env="toy", dropped="no_signal", version=0, rewards=[reward] * 4)


@pytest.mark.parametrize(("reward", "first", "failed"), [(1, 0.3, False), (0, 0.3, True), (1, None, True)])
def test_equal_rewards_are_a_success_only_after_a_rise(reward, first, failed):
    ending = explain_empty_batch([no_signal(reward)] * 3, first)
    assert ending.failed == failed
    assert "no variance" in ending.reason


def test_errors_are_never_taken_for_a_solved_task():
    broken = Outcome(env="toy", dropped="no_episodes", version=0, errors=["KeyError: 'answer'"] * 4)
    ending = explain_empty_batch([broken, broken, no_signal(1)], 0.3)
    assert ending.failed
    assert "8 episodes failed, the first with KeyError: 'answer'" in ending.reason


def test_the_training_reward_includes_groups_that_were_dropped():
    used = Outcome(env="toy", version=0, rewards=[1, 0, 0, 0], errors=["TimeoutError: late"])
    metrics = batch_metrics(Batch(step=3, outcomes=[used, no_signal(1)], groups=[group_of([1, 0, 0, 0])]))
    assert metrics["train/reward"] == 5 / 8
    assert (metrics["dropped/no_signal"], metrics["errors/TimeoutError"], metrics["train/staleness"]) == (
        1,
        1,
        2,
    )


def line_of(step, **groups):
    """A step's metrics, from the rewards of each environment's groups."""
    outcomes = [Outcome(env=env, version=0, rewards=rewards) for env in groups for rewards in groups[env]]
    return {"step": step} | batch_metrics(Batch(step=step, outcomes=outcomes, groups=[]))


def lines_of(**curves):
    """Each curve has the rewards of one group for each step, and the step has that group twice."""
    steps = enumerate(zip(*curves.values(), strict=True), 1)
    return [
        line_of(n, **{env: [group] * 2 for env, group in zip(curves, groups, strict=True)})
        for n, groups in steps
    ]


def ending_of(lines, **final):
    outcomes = [no_signal(reward).model_copy(update={"env": env}) for env in final for reward in final[env]]
    return explain_empty_batch(outcomes, lines[0]["train/reward"], RewardHistory(lines))


POOR, GOOD = [0, 0, 0, 0.2], [1, 1, 1, 0.2]
RISE = [POOR, *[GOOD] * 4]


@pytest.mark.parametrize("shift", [0, -5])
@pytest.mark.parametrize(
    ("curve", "final", "failed", "words"),
    [
        (RISE, [1] * 4, False, "has learned"),
        (RISE, [0.2] * 4, True, "fell from"),
        (RISE + [POOR] * 4, [1] * 4, False, "has learned"),
        (RISE, [1] * 7 + [0], False, "stalled below"),
        ([POOR, [0, 0, 0, 1], POOR], [0.3] * 4, True, "stalled below"),  # the top reward was found, and lost
        ([GOOD], [0.2] * 4, True, "nothing to learn from"),
    ],
)
def test_a_run_has_learned_only_if_it_ends_at_the_highest_reward(curve, final, failed, words, shift):
    lines = lines_of(toy=[[reward + shift for reward in group] for group in curve])
    ending = ending_of(lines, toy=[reward + shift for reward in final])
    assert (ending.failed, words in ending.reason) == (failed, True), ending.reason
    assert ("has learned" in ending.reason) == (words == "has learned")


def test_one_environments_rise_does_not_hide_anothers_collapse():
    lines = lines_of(large=[[10 * reward for reward in group] for group in RISE], small=RISE)
    assert not ending_of(lines, large=[10] * 2, small=[1] * 2).failed
    ending = ending_of(lines, large=[10] * 2, small=[0.2] * 2)
    assert ending.failed
    assert "The reward of small fell from 0.80, its level by step 5, to 0.20" in ending.reason


@pytest.mark.parametrize(("constant", "failed"), [(0, True), (1, False)])
def test_an_environment_that_never_varied_fails_a_mix_unless_it_has_the_top_reward(constant, failed):
    lines = lines_of(toy=RISE, flat=[[constant] * 4] * len(RISE))
    assert ending_of(lines, toy=[1] * 2, flat=[constant] * 2).failed == failed


def test_a_fall_is_reported_once_when_it_happens_and_at_the_end_unless_the_run_recovers(caplog):
    history, lines = RewardHistory(), lines_of(toy=RISE + [POOR] * 8 + [GOOD] * 3)
    with caplog.at_level(logging.WARNING, "distaff"):
        for line in lines[:-3]:
            history.record(line)
    (warning,) = caplog.messages
    assert warning.startswith("step 7: The reward of toy fell from 0.80")
    ending = explain_last_step(13, history)
    assert (ending.failed, "fell from 0.80, its level by step 5, to 0.05" in ending.reason) == (False, True)
    assert explain_last_step(16, RewardHistory(lines)).reason == "All 16 steps are done."


def test_a_resumed_run_remembers_the_best_level_of_the_steps_that_it_keeps(tmp_path):
    log = MetricsLog(tmp_path, 0, RunConfig())
    for line in lines_of(toy=RISE + [POOR] * 3):
        log.record(line.pop("step"), line)
    assert list(RewardHistory(MetricsLog(tmp_path, 8, RunConfig()).lines).falls()) == ["toy"]
    assert RewardHistory(MetricsLog(tmp_path, 5, RunConfig()).lines).falls() == {}


@pytest.mark.parametrize("old_steps", [0, 50])
def test_noise_is_not_taken_for_a_fall_and_does_not_hide_one(old_steps):
    """An older release, which recorded no standard errors, took the first `old_steps`."""
    rng = random.Random(0)

    def noisy_line(step, skill):
        chances = [rng.betavariate(skill, 1 - skill) for _ in range(8)]
        line = line_of(step, toy=[[rng.random() < chance for _ in range(4)] for chance in chances])
        return {key: value for key, value in line.items() if step > old_steps or key[:8] != "rewards/"}

    for _ in range(5):
        history = RewardHistory(noisy_line(step + 1, 0.6) for step in range(old_steps))
        for step in range(old_steps + 1, 101):
            history.record(noisy_line(step, 0.6))
            assert history.falls() == {}
        for step in range(101, 131):
            history.record(noisy_line(step, 0.3))
        assert list(history.falls()) == ["toy"]


def test_a_gradual_rise_and_fall_is_not_taken_for_noise():
    means = [0.1, 0.3, 0.5, 0.7, 0.9, 0.8, 0.6, 0.4, 0.2, 0.1, 0.1]
    history = RewardHistory(lines_of(toy=[[mean - 0.1, mean + 0.1] for mean in means]))
    assert history.falls() == {"toy": "The reward of toy fell from 0.80, its level by step 6, to 0.13."}
