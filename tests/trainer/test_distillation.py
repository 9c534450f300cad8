"""On-policy distillation: its gradient against the reverse KL, from a local and from a served teacher."""

import statistics

import numpy as np
import pytest
import torch
from fastapi import FastAPI

from envlib.config import RunConfig, TeacherConfig, TrainerConfig
from envlib.config.loading import validate
from envlib.config.resume import run_inputs, run_rule
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.pretrained import load_tokenizer
from envlib.storage.changes import compare
from envlib.types.group import ScoredDataGroup
from envlib.types.serialization import SerializedGroup
from tests.support import (
    VOCAB,
    awkward_groups,
    embedded,
    plain_logprobs,
    save_tiny,
    serving,
    tiny_model,
    tuned_model,
)
from tests.trainer.test_custom_algorithms import sequences
from tests.trainer.test_learner import error, flat_gradient
from trainer.learner import Learner
from trainer.teacher import TEACHER_LOGPROBS, Teacher, connect_teacher


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1)


@pytest.fixture(scope="module")
def teacher_url(teacher_folder):
    with embedded(teacher_folder) as url:
        yield url


def distilled(groups, teacher_model, teacher=(), **settings):
    model, config = tuned_model(), TeacherConfig(model="teacher", **dict(teacher))
    learner = Learner(model, TrainerConfig(**settings), teacher=Teacher(config, teacher_model))
    metrics = learner.backward(learner.samples(groups), 0)[1].result(learner.world)[0]
    return flat_gradient(model), metrics


def written_out(groups, teacher, coef=1.0, reward_coef=1.0):
    model, log_ratios = tiny_model(), []
    total = sum(label != -100 for group in groups for mask in group.masks for label in mask)
    for group in groups:
        rewards = list(group.rewards().values())
        for (episode, new, rollout), (_, theirs, _) in zip(
            sequences(model, group), sequences(teacher, group), strict=True
        ):
            of_reward = (rewards[episode] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            advantage = reward_coef * of_reward + coef * (theirs - new).detach()
            weight = (new.detach() - rollout).exp().clamp(max=2)
            (-(advantage * weight * new).sum() / total).backward()
            log_ratios += (new - theirs).tolist()
    return flat_gradient(model), statistics.mean(log_ratios)


@pytest.mark.parametrize(
    ("kind", "teacher", "settings"),
    [
        ("qwen3", {}, {}),
        ("qwen3", {"coef": 0.3, "reward_coef": 0}, {"micro_batch_tokens": 16}),
        ("lfm2", {"reward_coef": 2}, {}),
        ("jamba", {}, {}),  # this teacher cannot use the tree
        ("qwen3", {}, {"prefix_tree": False, "gradient_checkpointing": True}),
    ],
)
def test_a_local_teacher_gives_the_formulas_gradient_and_its_kl(kind, teacher, settings):
    actual, metrics = distilled(awkward_groups(), tuned_model(kind, seed=1), teacher, **settings)
    expected, kl = written_out(awkward_groups(), tiny_model(kind, seed=1), **teacher)
    assert error(actual, expected) < 1e-4
    assert metrics["train/teacher_kl"] == pytest.approx(kl, abs=1e-4)


def test_the_expected_gradient_is_that_of_the_reverse_kl_at_the_sampling_temperature():
    """Every token of the vocabulary is a sample, whose loss is weighted by its probability."""
    prompt, teacher, model = [5, 6, 7], tiny_model("qwen3", seed=1), tiny_model()
    tokens = [[*prompt, token] for token in range(VOCAB)]
    masks = [[-100] * 3 + row[3:] for row in tokens]
    group = ScoredDataGroup(tokens=tokens, masks=masks, scores=[0.0] * VOCAB, temperature=0.7)
    ours, theirs = (
        (net(torch.tensor([prompt])).logits[0, -1] / 0.7).log_softmax(-1) for net in (model, teacher)
    )
    (ours.exp() * (ours - theirs.detach())).sum().backward()
    # An importance weight of VOCAB times the probability turns the mean over tokens into the expectation.
    group.inference_logprobs = [[1.0] * 3 + [-np.log(VOCAB)] for _ in tokens]
    actual, _ = distilled([group], tuned_model("qwen3", seed=1), importance_high=VOCAB)
    assert error(actual, flat_gradient(model)) < 1e-4


def test_a_policy_that_equals_its_teacher_has_no_gradient():
    actual, metrics = distilled(awkward_groups(), tuned_model(), {"reward_coef": 0})
    assert actual.abs().max() < 1e-6
    assert abs(metrics["train/teacher_kl"]) < 1e-6


def test_a_custom_loss_gets_the_teachers_logprobs(tmp_path):
    (tmp_path / "own.py").write_text("loss = lambda inputs: (inputs.logprobs - inputs.teacher_logprobs) ** 2")
    model, teacher, groups = tiny_model(), tiny_model("qwen3", seed=1), awkward_groups()
    squares = [
        (ours[1] - theirs[1].detach()) ** 2
        for group in groups
        for ours, theirs in zip(sequences(model, group), sequences(teacher, group), strict=True)
    ]
    torch.cat(squares).mean().backward()
    actual, _ = distilled(groups, tuned_model("qwen3", seed=1), loss=f"{tmp_path}/own.py:loss")
    assert error(actual, flat_gradient(model)) < 1e-4


def test_a_served_teacher_gives_the_local_ones_gradient_at_any_temperature(tiny_folder, teacher_url):
    served = connect_teacher(RunConfig(model=tiny_folder, teacher={"base_url": teacher_url}))
    actual, _ = distilled(served.score(list(map(SerializedGroup.of, awkward_groups()))), None)
    assert error(actual, written_out(awkward_groups(), tiny_model("qwen3", seed=1))[0]) < 1e-4


def test_another_server_errs_only_by_a_constant_at_each_position(tiny_folder, teacher_url):
    served = connect_teacher(RunConfig(model=tiny_folder, teacher={"base_url": teacher_url}))
    object.__setattr__(served.model, "owner", "vllm")
    teacher, prompt = tiny_model("qwen3", seed=1), [5, 6, 7]
    likeliest = teacher(torch.tensor([prompt])).logits[0, -1].argmax().item()
    replies = [likeliest, 10, 11, 12, 13]
    tokens, masks = [[*prompt, n] for n in replies], [[-100] * 3 + [n] for n in replies]
    for temperature, bound in [(0.1, 0.01), (0.7, 2), (1.0, 1e-4)]:
        group = ScoredDataGroup(tokens=tokens, masks=masks, scores=[0.0] * 5, temperature=temperature)
        rows = served.score([SerializedGroup.of(group)])[0].arrays[TEACHER_LOGPROBS]
        errors = [
            row[-1] - plain_logprobs(teacher, prompt, [n], temperature).item()
            for row, n in zip(rows, replies, strict=True)
        ]
        assert max(errors) - min(errors) < 1e-3
        assert abs(errors[0]) < bound


def test_a_teacher_with_another_vocabulary_is_refused_wherever_it_runs(tmp_path, teacher_folder, teacher_url):
    tokenizer = load_tokenizer(teacher_folder)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(policy := save_tiny(tmp_path))
    for teacher in ({"model": teacher_folder}, {"base_url": teacher_url}):
        with pytest.raises(
            DistaffError, match=r"another vocabulary.*1 of 301 tokens differ, such as '<tool>'"
        ):
            connect_teacher(RunConfig(model=policy, teacher=teacher))
    assert connect_teacher(RunConfig(model=teacher_folder, teacher={"model": policy})) is None


def test_a_server_that_does_not_echo_or_that_fails_never_gives_values(tiny_folder):
    app, replies = FastAPI(), [[None, float("-1")], [None, None, -1.0]]
    app.get("/v1/models")(lambda: {"data": [{"id": tiny_folder}]})
    app.post("/v1/completions")(
        lambda: {"choices": [{"index": 0, "logprobs": {"token_logprobs": replies.pop(0)}}]}
    )
    group = SerializedGroup.of(ScoredDataGroup(tokens=[[5, 6, 7]], masks=[[-100, 6, 7]], scores=[0.0]))
    with serving(app) as url:
        config = RunConfig(model=tiny_folder, teacher={"base_url": url})
        served = connect_teacher(config)
        with pytest.raises(Unreachable, match="does not echo"):
            served.score([group])
        replies.append([])
        with pytest.raises(DistaffError, match="does not echo"):
            connect_teacher(config)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"teacher": {"coef": 2}}, "need a teacher"),
        ({"teacher": {"model": "m", "api_key": "k"}}, "need base_url"),
        ({"teacher": {"model": "m", "coef": 0}}, "only a trainer.loss"),
        ({"teacher": {"model": "m"}, "env": {"skip_epochs": 2}}, "would skip none"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(values, message):
    with pytest.raises(DistaffError, match=message):
        validate(RunConfig, values)


def test_a_resume_refuses_another_teacher_but_not_another_address_and_saves_no_key(
    tiny_folder, teacher_folder
):
    def severities(was, now):
        before, after = (RunConfig(model=tiny_folder, teacher=teacher) for teacher in (was, now))
        return {c.severity for c in compare(run_inputs(before), run_inputs(after), run_rule(after, True))}

    local, served = {"model": teacher_folder}, {"base_url": "http://127.0.0.1:1", "api_key": "hunter2"}
    assert severities(local, {"model": tiny_folder}) == severities({}, served) == {"refused"}
    assert severities(local, local | {"coef": 2}) == {"refused"}
    assert severities(served, {"base_url": "http://127.0.0.1:2"}) == set()
    config = RunConfig(model=tiny_folder, teacher=served)
    assert "hunter2" not in f"{config.public_values()} {run_inputs(config)} {config!r}"
