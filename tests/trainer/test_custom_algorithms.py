"""The user's own loss and advantages, and importance sampling, each against a written-out gradient."""

import math
import statistics

import pytest
import torch

from envlib.config import RunConfig, TrainerConfig
from envlib.config.resume import run_inputs, run_rule
from envlib.runtime.errors import DistaffError
from envlib.storage.changes import compare
from tests.support import ROOT, awkward_groups, tiny_model, tuned_model
from tests.trainer.test_learner import error, flat_gradient, gradient
from trainer.algorithms.registry import check_user_functions
from trainer.learner import Learner
from trainer.offline import replay

EXAMPLE = ROOT / "examples/algorithm.py"
SOURCE = """
import torch

def squared(inputs):
    return -inputs.advantages * inputs.logprobs + 0.1 * (inputs.logprobs - inputs.rollout_logprobs) ** 2

def ramp(group):
    return [reward * torch.arange(length) / length for reward, length in zip(group.rewards, group.lengths)]

scalar = lambda inputs: inputs.logprobs.mean()
column = lambda inputs: inputs.logprobs[:, None]
detached = lambda inputs: inputs.old_logprobs
needs_reference = lambda inputs: inputs.logprobs - inputs.ref_logprobs
short = lambda group: group.rewards[1:]
mean = lambda group: group.rewards.mean()
misfit = lambda group: [torch.zeros(3) for _ in group.rewards]
infinite = lambda group: 1 / group.rewards
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)
    return tmp_path / "own.py"


def sequences(model, group):
    """For each sequence, its episode, and its log-probabilities from the model and the rollout."""
    for tokens, mask, rollout, episode in zip(
        group.tokens, group.masks, group.inference_logprobs, group.episodes, strict=True
    ):
        ids, trained = torch.tensor(tokens), torch.tensor(mask[1:]) != -100
        logits = model(ids[None], use_cache=False).logits[0, :-1] / group.temperature
        yield (
            episode,
            logits.log_softmax(-1).gather(1, ids[1:, None])[trained, 0],
            torch.tensor(rollout[1:])[trained],
        )


def written_out(groups, token_losses):
    """`token_losses` gets a group's rewards, and an episode's index, log-probabilities and sample lengths."""
    model = tiny_model()
    total = sum(label != -100 for group in groups for mask in group.masks for label in mask)
    for group in groups:
        rows, rewards = list(sequences(model, group)), list(group.rewards().values())
        for episode in range(len(rewards)):
            _, new, rollout = zip(*(row for row in rows if row[0] == episode), strict=True)
            losses = token_losses(rewards, episode, torch.cat(new), torch.cat(rollout), list(map(len, new)))
            (losses.sum() / total).backward()
    return flat_gradient(model)


@pytest.mark.parametrize("settings", [{}, {"prefix_tree": False}, {"micro_batch_tokens": 16}])
def test_a_custom_loss_with_an_advantage_for_each_token_gives_its_formulas_gradient(own, settings):
    def formula(rewards, episode, new, rollout, lengths):
        return -rewards[episode] * torch.arange(len(new)) / len(new) * new + 0.1 * (new - rollout) ** 2

    groups = awkward_groups()
    actual, _ = gradient(tuned_model(), groups, loss=f"{own}:squared", advantage=f"{own}:ramp", **settings)
    assert error(actual, written_out(groups, formula)) < 1e-4


def test_the_example_gives_its_formulas_gradient():
    def formula(rewards, episode, new, rollout, lengths):
        weight = (new.detach() - rollout).exp().clamp(max=2)
        return -(rewards[episode] - statistics.median_low(rewards)) * new * weight

    paths = {"loss": f"{EXAMPLE}:reinforce", "advantage": f"{EXAMPLE}:above_median"}
    actual, _ = gradient(tuned_model(), awkward_groups(), **paths)
    assert error(actual, written_out(awkward_groups(), formula)) < 1e-4


def test_a_shipped_algorithm_goes_through_the_same_interface():
    paths = {
        "loss": "trainer.algorithms.losses:cispo",
        "advantage": "trainer.algorithms.advantages:rloo_advantage",
    }
    expected, _ = gradient(tuned_model(), awkward_groups(), algorithm="rloo")
    assert error(gradient(tuned_model(), awkward_groups(), **paths)[0], expected) < 1e-6


@pytest.mark.parametrize(
    "mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]
)
def test_each_importance_sampling_mode_gives_its_formulas_gradient_and_logs_its_share(mode):
    low, high, outside = (0, 2, []) if mode == "none" else (0.2, 1.1, [])

    def formula(rewards, episode, new, rollout, lengths):
        weights = []
        for sample in (new.detach() - rollout).split(lengths):
            for log_ratio in [sample.sum()] * len(sample) if mode.startswith("sequence") else sample:
                ratio = math.exp(log_ratio)
                outside.append(not low <= ratio <= high)
                weights.append(ratio * (not outside[-1]) if "mask" in mode else min(max(ratio, low), high))
        weight = 1 if mode == "none" else torch.tensor(weights)
        return -(rewards[episode] - statistics.mean(rewards)) * new * weight

    settings = {"algorithm": "dr_grpo", "aggregation": "token", "importance_sampling": mode}
    settings |= {"importance_low": low, "importance_high": high, "micro_batch_tokens": 64}
    groups = awkward_groups()
    assert error(gradient(tuned_model(), groups, **settings)[0], written_out(groups, formula)) < 1e-4
    assert 0.1 < statistics.mean(outside) < 0.95 or mode == "none"
    metrics = Learner(tuned_model(), TrainerConfig(**settings)).step(groups, 0)
    name = f"train/importance_{'masked' if 'mask' in mode else 'truncated'}"
    assert metrics.get(name) == (None if mode == "none" else pytest.approx(statistics.mean(outside)))


@pytest.mark.parametrize(
    ("key", "path", "message"),
    [
        ("loss", "{}:scalar", r"the shape \[5\], but returned the shape \[\]"),
        ("loss", "{}:column", r"returned the shape \[5, 1\]"),
        ("loss", "{}:detached", "no gradient"),
        ("loss", "{}:needs_reference", "fails on a trial input: TypeError"),
        ("loss", "{}:sqaured", "no function 'sqaured'. It defines: squared, ramp"),
        ("loss", "{}", "must be FILE.py:name"),
        ("loss", "absent.py:f", "no file 'absent.py'"),
        ("loss", "absent:f", "failed to import"),
        ("advantage", "{}:short", "must return 8 advantages"),
        ("advantage", "{}:mean", "must return 8 advantages"),
        ("advantage", "{}:misfit", "must return 8 advantages"),
        ("advantage", "{}:infinite", "NaN or infinity"),
    ],
)
def test_a_wrong_function_is_refused_before_the_model_loads(own, key, path, message):
    config = RunConfig(model="./no-such-model", trainer={key: path.format(own)})
    with pytest.raises(DistaffError, match=f"trainer.{key}.*{message}"):
        replay(config, own.with_name("no-such-dump"), own.parent, None)


def test_a_loss_gets_the_reference_only_where_there_is_one(own):
    check_user_functions(RunConfig(trainer={"loss": f"{own}:needs_reference", "kl_coef": 0.1}))


def test_a_resume_refuses_another_function_reports_an_edit_and_follows_a_move(own, tiny_folder):
    def severities(path):
        config = RunConfig(model=tiny_folder, trainer={"loss": path})
        return {change.severity for change in compare(before, run_inputs(config), run_rule(config, True))}

    before = run_inputs(RunConfig(model=tiny_folder, trainer={"loss": f"{own}:squared"}))
    assert severities(f"{own}:scalar") == severities(None) == {"refused"}
    saved_loss = before.settings.pop("trainer.loss")  # as in a run of the first release
    assert (severities(saved_loss), severities(None)) == ({"refused"}, set())
    before.settings["trainer.loss"] = saved_loss
    (own.parent / "moved").mkdir()
    moved = own.rename(own.parent / "moved/own.py")
    assert severities(f"{moved}:squared") == {"free"}
    moved.write_text(SOURCE + "# edited")
    assert severities(f"{moved}:squared") == {"free", "reported"}
