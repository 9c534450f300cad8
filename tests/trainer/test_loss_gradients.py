"""The gradient of every term of the loss, against derivatives that are worked out by hand."""

import math
import random
import statistics
from typing import get_args

import pytest
import torch

from envlib import ScoredDataGroup
from envlib.config import Aggregation, Algorithm, Estimator, TrainerConfig
from trainer.algorithms.losses import LossInputs, kl, ppo, sft_first_token
from trainer.batching.samples import training_samples
from trainer.distributed.world import World
from trainer.objective import MetricAccumulator, micro_batch_loss

LOW, HIGH, CONSTANT, KL_COEF = 0.2, 0.3, 7, 0.4
REWARDS = [1.0, 0.0, 0.25, 0.9]
# Each sample's episode, and its tokens' ratios. The tokens, and the samples' geometric means, lie below,
# inside and above the clip range and past the dual clip, for both signs of the advantage.
SAMPLES = [
    (0, [0.5, 1.1, 1.25, 1.5]),
    (0, [1.4, 5.0]),
    (1, [0.5, 0.85, 2.0, 4.0]),
    (1, [0.6]),
    (2, [3.5, 6.0]),
    (2, [0.75, 1.0, 1.2]),
    (3, [0.3, 0.9]),
]
KL_VALUES = {"k1": lambda d: d, "k2": lambda d: d * d / 2, "k3": lambda d: math.exp(-d) + d - 1}
KL_SLOPES = {"k1": lambda d: d, "k2": lambda d: d, "k3": lambda d: 1 - math.exp(-d)}


def advantage_of(algorithm, episode):
    reward, others = REWARDS[episode], REWARDS[:episode] + REWARDS[episode + 1 :]
    if algorithm == "rloo":
        return reward - statistics.mean(others)
    return (reward - statistics.mean(REWARDS)) / (
        1 if algorithm == "dr_grpo" else statistics.stdev(REWARDS) + 1e-6
    )


def weight_of(aggregation, episode):
    if aggregation == "token":
        return 1 / sum(len(ratios) for _, ratios in SAMPLES)
    length = sum(len(ratios) for owner, ratios in SAMPLES if owner == episode)
    return 1 / len(REWARDS) / (length if aggregation == "episode" else CONSTANT)


def policy_slopes(algorithm, ratios, advantage, importances):
    """The derivative of one sample's summed loss by each of its log-probabilities."""
    importances = [min(importance, 2) for importance in importances]
    if algorithm == "gspo":
        importances = [statistics.mean(importances)] * len(ratios)
        ratios = [statistics.geometric_mean(ratios)] * len(ratios)
    for ratio, importance in zip(ratios, importances, strict=True):
        if algorithm == "cispo":
            yield -min(max(ratio, 1 - LOW), 1 + HIGH) * advantage * importance
        else:
            learns = ratio <= 1 + HIGH if advantage > 0 else 1 - LOW <= ratio <= 3
            yield -ratio * advantage * importance * learns


@pytest.mark.parametrize("estimator", [None, *get_args(Estimator)])
@pytest.mark.parametrize("aggregation", get_args(Aggregation))
@pytest.mark.parametrize("algorithm", get_args(Algorithm))
@pytest.mark.parametrize("first_update", [True, False])
def test_each_token_gets_the_gradient_of_the_formula(algorithm, aggregation, estimator, first_update):
    rng, old, rollout, new, gaps, expected = random.Random(0), -5.0, [], [], [], []
    for episode, ratios in SAMPLES:
        ratios = [1.0] * len(ratios) if first_update else ratios
        importances = [rng.choice([0.4, 1, 1.7, 6]) for _ in ratios]
        rollout.append([1.0] + [old - math.log(importance) for importance in importances])
        new += [old + math.log(ratio) for ratio in ratios]
        for slope in policy_slopes(algorithm, ratios, advantage_of(algorithm, episode), importances):
            gaps.append(rng.uniform(-2, 2))
            pull = KL_COEF * KL_SLOPES[estimator](gaps[-1]) if estimator else 0
            expected.append((slope + pull) * weight_of(aggregation, episode))
    group = ScoredDataGroup(
        tokens=[[5] * len(row) for row in rollout],
        masks=[[-100] + [5] * (len(row) - 1) for row in rollout],
        scores=[REWARDS[episode] for episode, _ in SAMPLES],
        episodes=[episode for episode, _ in SAMPLES],
        inference_logprobs=rollout,
    )
    settings = {"clip_low": LOW, "clip_high": HIGH, "kl_coef": KL_COEF, "kl_estimator": estimator or "k3"}
    logprobs, metrics = torch.tensor(new, requires_grad=True), MetricAccumulator()
    micro_batch_loss(
        TrainerConfig(algorithm=algorithm, **settings),
        training_samples([group], algorithm, aggregation, constant=CONSTANT),
        0,
        metrics,
        logprobs=logprobs,
        entropy=torch.zeros(len(new)),
        old_logprobs=None if first_update else torch.full([len(new)], old),
        ref_logprobs=logprobs.detach() - torch.tensor(gaps) if estimator else None,
    ).backward()
    assert logprobs.grad.tolist() == pytest.approx(expected, abs=1e-5)
    if estimator:
        logged = metrics.result(World(torch.device("cpu")))[0]["train/kl"]
        assert logged == pytest.approx(statistics.mean(map(KL_VALUES[estimator], gaps)), abs=1e-5)


@pytest.mark.parametrize("estimator", get_args(Estimator))
def test_over_a_whole_vocabulary_an_estimator_has_the_gradient_of_a_kl_divergence(estimator):
    logits = torch.tensor([0.3, -1.0, 1.2, 0.0, -0.4], dtype=torch.float64, requires_grad=True)
    logprobs, ref_logprobs = (
        logits.log_softmax(0),
        torch.tensor([1, 0.5, -0.5, 0, 0.2]).double().log_softmax(0),
    )
    policy, reference, gaps = logprobs.detach().exp(), ref_logprobs.exp(), logprobs.detach() - ref_logprobs
    expectation = (policy * kl(logprobs, ref_logprobs, estimator)).sum()
    expectation.backward()
    divergence = (policy * gaps).sum()
    # These are the derivatives by the logits of KL(reference || policy) and of KL(policy || reference).
    expected = policy - reference if estimator == "k3" else policy * (gaps - divergence)
    torch.testing.assert_close(logits.grad, expected)
    if estimator != "k2":  # its value is biased
        torch.testing.assert_close(expectation, divergence)


@pytest.mark.parametrize(("advantage", "importance"), [(1, 1), (-2, 0.25), (0, 1)])
def test_sft_first_token_weights_the_first_token_of_every_sample(advantage, importance):
    logprobs, zeros = -torch.arange(1.0, 8).requires_grad_(), torch.zeros(7)
    sample_index = torch.tensor([0, 0, 0, 1, 2, 4, 4])
    inputs = LossInputs(
        logprobs, zeros, zeros, zeros + advantage, sample_index, 0, 0, None, zeros + importance
    )
    (gradient,) = torch.autograd.grad(sft_first_token(inputs).sum(), logprobs)
    assert gradient.tolist() == [-advantage * importance * weight for weight in (10, 1, 1, 10, 10, 10, 1)]


def ppo_of(ratios, advantages, clip):
    logprobs, zeros = torch.tensor(ratios).log().requires_grad_(), torch.zeros(len(ratios))
    outputs = ppo(LossInputs(logprobs, zeros, zeros, torch.tensor(advantages), zeros.long(), clip, clip))
    outputs.loss.sum().backward()
    return logprobs.grad.tolist(), outputs.clipped.tolist()


def test_a_clip_range_of_zero_leaves_the_first_update_its_whole_gradient():
    assert ppo_of([1.0, 1.0], [2.0, -2.0], clip=0) == ([-2, 2], [False, False])


def test_a_token_counts_as_clipped_exactly_if_clipping_takes_its_gradient():
    gradient, clipped = ppo_of([0.5, 1.1, 2.0, 4.0] * 2, [1.0] * 4 + [-1.0] * 4, clip=0.2)
    assert clipped == [slope == 0 for slope in gradient]
