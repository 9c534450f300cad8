"""What a hook puts in a sequence or a group is honoured, or is named. That holds for both base classes."""

import copy
import json

import numpy as np
import pytest

import envlib
from envlib import atropos
from envlib.env.runner import EnvRunner
from envlib.runtime.warn_once import warn_once
from envlib.types.serialization import SerializedGroup
from tests.support import group_from
from trainer.batching.samples import training_samples

both_packages = pytest.mark.parametrize("package", [envlib, atropos])
TWO = {"tokens": [[5, 6], [5, 7]], "masks": [[-100, 6], [-100, 7]], "scores": [0.0, 1.0]}


async def stored_group(package, hook, results):
    """The group as the trainer reads it, when the hook returns each of the results in turn."""

    async def next_result(self, item):
        return results.pop(0), []

    async def get_next_item(self):
        return "item"

    warn_once.cache_clear()
    cls = type("Env", (package.BaseEnv,), {hook: next_result, "get_next_item": get_next_item})
    env = cls(package.BaseEnvConfig(group_size=2, temperature=0.7))
    env.tokenizer = type("Tokenizer", (), {"decode": str})
    group = await group_from(EnvRunner(env, seed=0, wait_timeout=1), 0)
    return SerializedGroup.read(SerializedGroup.of(group).to_bytes()).group()


def from_items(package, *extras):
    items = [{key: TWO[key][index] for key in TWO} | extra for index, extra in enumerate(extras)]
    return stored_group(package, "collect_trajectory", items)


def samples_of(group):
    return training_samples([group], "dr_grpo", "token")


@both_packages
async def test_the_fields_of_a_sequence_reach_its_training_sample(package, caplog):
    first = {"inference_logprobs": [1.0, -2.0], "overrides": {"set_advantage_to_zero": np.True_}}
    second = {"inference_logprobs": [1.0, -3.0], "overrides": {"set_advantage_to_zero": np.False_}}
    group = await from_items(
        package, first | {"advantages": None}, second | {"messages": ["hi"], "images": []}
    )
    samples = samples_of(group)
    assert [(one.advantage, one.rollout_logprobs.tolist()) for one in samples] == [(0, [-2]), (0.5, [-3])]
    assert (group.messages, caplog.text) == ([None, ["hi"]], "")


@both_packages
@pytest.mark.parametrize("place", ["overrides", "generation_params", "group_overrides", None])
@pytest.mark.parametrize("stated", [(0.5, 0.5), (0.5, 1.5), (None, 1.5)])
async def test_a_temperature_that_a_sequence_states_holds_for_it_alone(package, place, stated):
    extras = [{place: {"temperature": value}} if place else {"temperature": value} for value in stated]
    group, expected = await from_items(package, *extras), [value or 0.7 for value in stated]
    assert [sample.temperature for sample in samples_of(group)] == expected
    assert group.format == (1 if expected[0] == expected[1] else 3)


@both_packages
@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"overides": {"set_advantage_to_zero": True}}, "Did you mean 'overrides'"),
        ({"weight": 2}, "'weight'"),
        ({"overrides": {"advantage": 2}}, "overrides.advantage has no effect"),
        ({"group_overrides": {"set_advantage_to_zero": True}}, "group_overrides.set_advantage_to_zero"),
        ({"generation_params": {"top_p": 0.5}}, "generation_params.top_p"),
        ({"inference_logprobs": [1.0, -1.0]}, "inference_logprobs is left out"),
    ],
)
async def test_a_field_of_a_sequence_that_has_no_effect_is_named(package, extra, words, caplog):
    assert (await from_items(package, {}, extra)).scores == [0, 1]
    assert caplog.text.count(words) == 1


@both_packages
@pytest.mark.parametrize(
    ("name", "value"),
    [("advantages", [0, 1]), ("images", ["a.png"]), ("distill_logprobs", [[-1.0]]), ("temperature", 0)],
)
async def test_a_field_that_cannot_be_trained_on_is_refused_by_name(package, name, value):
    group = await from_items(package, {}, {name: value})
    assert (group.scores, name in group.errors[0]) == ([], True)


@both_packages
@pytest.mark.parametrize(
    "extra", [{"ref_logprobs": [[1.0, -1.0]] * 2}, {"messages": ["one"]}, {"truncated": [True]}]
)
async def test_a_field_of_a_group_that_has_no_effect_is_named(package, extra, caplog):
    assert (await stored_group(package, "collect_trajectories", [TWO | extra])).scores == [0, 1]
    assert next(iter(extra)) in caplog.text


@both_packages
async def test_an_unknown_key_of_a_group_is_named(package, caplog):
    await stored_group(package, "collect_trajectories", [TWO | {"inference_logprob": [[1, -1]] * 2}])
    assert "inference_logprob" in caplog.text


@both_packages
async def test_a_group_keeps_its_episodes_and_the_temperature_that_it_states(package):
    built = envlib.ScoredDataGroup(**{key: TWO[key] + TWO[key][:1] for key in TWO}, episodes=[0, 1, 0])
    group = await stored_group(package, "collect_trajectories", [built])
    assert [(one.advantage, one.temperature) for one in samples_of(group)] == [
        (advantage, 0.7) for advantage in (-0.5, 0.5, -0.5)
    ]
    assert (await stored_group(package, "collect_trajectories", [TWO | {"temperature": 2}])).temperature == 2


def test_a_posted_group_is_trained_at_its_stated_temperature_and_needs_a_fitting_truncated():
    group = envlib.ScoredDataGroup(**TWO, generation_params={"temperature": 0.5})
    assert [sample.temperature for sample in samples_of(group)] == [0.5, 0.5]
    with pytest.raises(ValueError, match="truncated has 1 sequences"):
        envlib.ScoredDataGroup(**TWO, truncated=[True]).check()


@both_packages
@pytest.mark.parametrize("field_of", [getattr, lambda group, name: group[name]])
async def test_a_group_is_built_by_appending_to_an_empty_one(package, field_of):
    fields = TWO | {"messages": ["a", "b"], "inference_logprobs": [[1, -1]] * 2, "overrides": [{}, None]}
    built = package.ScoredDataGroup()
    for name, values in fields.items():
        for value in values:
            field_of(built, name).append(value)
    field_of(built, "group_overrides")["temperature"] = 1.5
    assert field_of(built, "advantages") == field_of(package.ScoredDataGroup(), "messages") == []
    group = await stored_group(package, "collect_trajectories", [copy.deepcopy(built)])
    assert ({name: group[name] for name in fields}, group.temperature) == (fields, 1.5)
    assert group["advantages"] is group.routes is None
    with pytest.raises((KeyError, AttributeError), match="mesages"):
        field_of(built, "mesages")


def test_a_field_that_stays_empty_counts_as_absent_and_is_written_as_before():
    appended, given = envlib.ScoredDataGroup(), envlib.ScoredDataGroup(**TWO)
    for name, values in TWO.items():
        appended[name].extend(values)
    assert given["messages"] is appended.get("messages") is None
    assert ("messages" in appended, appended.get("routes", 7), appended == given) == (False, 7, True)
    assert appended.model_dump_json() == given.model_dump_json()
    assert SerializedGroup.of(appended).to_bytes() == SerializedGroup.of(given).to_bytes()
    assert json.loads(appended.model_dump_json()).keys().isdisjoint({"routes", "truncated"})
