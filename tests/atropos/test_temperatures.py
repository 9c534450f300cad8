"""A sequence that a hook builds is trained at the temperature at which it was sampled, or is refused."""

import contextvars

import pytest

import envlib
from envlib import DistaffError, Unreachable, atropos, tokenize_for_trainer
from envlib.config import TrainerConfig
from envlib.env.runner import EnvRunner
from envlib.runtime.warn_once import warn_once
from envlib.storage.dumps import read_dump
from envlib.types.sampled_calls import record_completion, recording_calls
from envlib.types.serialization import SerializedGroup
from server.rollouts.atropos.messages import as_atropos
from tests.servers import proxy
from tests.support import completion, embedded, group_from, group_of, tuned_model
from trainer.learner import Learner

QUESTION = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def url(tiny_folder):
    with embedded(tiny_folder) as address:
        yield address


@pytest.fixture(scope="module")
def parrot(url):
    """A server that gives the same completion at every temperature, and accepts any sampling field."""

    async def meddle(path, body, forward):
        if path.endswith("completions"):
            return await forward(body | {"temperature": 0, "frequency_penalty": 0, "min_p": 0})

    with proxy(url, meddle) as address:
        yield address


async def group_of_rows(url, build, package=atropos, scores=None):
    class Env(package.BaseEnv):
        async def get_next_item(self):
            return "item"

        async def collect_trajectories(self, item):
            rows = await build(self)
            group = {key: [row.get(key) for row in rows] for key in rows[-1]}
            return group | {"scores": scores or list(range(len(rows)))}, []

    warn_once.cache_clear()
    runner = EnvRunner(Env(package.BaseEnvConfig(), [package.APIServerConfig(base_url=url)]), 0, 1)
    await runner.start()
    group = await group_from(runner, 0)
    assert group.errors == []
    return group


def temperatures(group):
    return [group.temperature_of(index) for index in range(len(group.tokens))]


async def managed(env, *turns, between=" Go on."):
    """One sequence with its sampled ids, with a turn at each temperature."""
    async with env.server.managed_server() as server:
        prompt = "Once"
        for temperature in turns:
            await server.completion(prompt=prompt, max_tokens=6, temperature=temperature)
            (node,) = server.get_state()["nodes"]
            prompt = node.full_text + between
    return {"tokens": node.tokens, "masks": node.masked_tokens, "inference_logprobs": node.logprobs}


async def retokenized(env, *turns, chat=QUESTION, edit=str, **fields):
    """One sequence that is tokenized again from the text of its turns."""
    for temperature in turns:
        reply = await env.server.chat_completion(
            messages=chat, max_tokens=6, temperature=temperature, **fields
        )
        text = edit(reply.choices[0].message.content)
        chat = [*chat, {"role": "assistant", "content": text}, {"role": "user", "content": "Another."}]
    return tokenize_for_trainer(env.tokenizer, chat[:-1], train_on_all_assistant_turns=True)


async def generated(env, temperature):
    tokens = [5, 6]
    sampled = await env.server.generate(tokens, max_tokens=6, temperature=temperature, seed=0)
    tokens += sampled.token_ids
    return {"tokens": tokens, "masks": [-100, -100, *sampled.token_ids]}


async def test_the_trainers_logprobs_are_the_samplers_at_each_temperature_of_a_group(url, tmp_path):
    async def build(env):
        return [await managed(env, value, value) for value in (0.5, 1.5, 1.0)][::-1]

    (tmp_path / "dump.jsonl").write_text((await group_of_rows(url, build)).model_dump_json())
    ((_, _, group),) = read_dump(tmp_path / "dump.jsonl")
    assert (temperatures(group), group.format) == ([1.0, 1.5, 0.5], 3)
    assert Learner(tuned_model(), TrainerConfig()).step([group], 0)["train/logprob_gap_stale"] < 1e-4


@pytest.mark.parametrize("package", [envlib, atropos])
@pytest.mark.parametrize("sample", [retokenized, generated])
async def test_text_and_direct_calls_are_matched_to_their_sequences(url, package, sample):
    async def build(env):
        return [await sample(env, value) for value in (0.6, 5.0)][::-1]

    assert temperatures(await group_of_rows(url, build, package)) == [5.0, 0.6]


@pytest.mark.parametrize("judge", [0, 0.2])
@pytest.mark.parametrize("edit", [str, lambda text: f"So: {text}!", lambda text: text[:3], lambda text: "Hm"])
async def test_a_judge_does_not_decide_the_temperature_even_if_it_writes_the_same_text(parrot, judge, edit):
    async def build(env):
        await retokenized(env, judge, chat=[{"role": "system", "content": "Grade."}, *QUESTION], edit=edit)
        return [await retokenized(env, 1.3, edit=edit) for _ in range(2)]

    group = await group_of_rows(parrot, build)
    assert (group.temperature, group.overrides, group.format) == (1.3, None, 1)


async def test_a_greedy_baseline_is_allowed_if_it_gets_no_advantage(url, parrot):
    async def untrained(env):
        return [await managed(env, value) for value in (0, 1.3, 1.3)][1:]

    async def without_advantage(env):
        return [
            await managed(env, 1.3),
            await managed(env, 0) | {"overrides": {"set_advantage_to_zero": True}},
        ]

    assert temperatures(await group_of_rows(parrot, untrained)) == [1.3, 1.3]
    assert temperatures(await group_of_rows(url, without_advantage)) == [1.3, 1.3]


@pytest.mark.parametrize("sample", [managed, retokenized])
@pytest.mark.parametrize(
    ("turns", "words"), [([0], "greedily"), ([1e-7], "greedily"), ([0.5, 1.5], "mixes"), ([1, 0], "mixes")]
)
async def test_a_sequence_without_one_temperature_ends_the_command(parrot, sample, turns, words):
    async def build(env):
        return [await sample(env, *turns)]

    with pytest.raises(Unreachable, match=f"sequence 0 .*{words}.* temperature"):
        await group_of_rows(parrot, build)


async def test_two_temperatures_within_one_run_of_trained_tokens_end_the_command(url):
    async def build(env):
        return [await managed(env, 1.5, 0.5, between="")]

    with pytest.raises(Unreachable, match=r"mixes the temperatures 0\.5, 1\.5"):
        await group_of_rows(url, build)


async def test_equal_sequences_share_out_their_calls_only_if_the_order_makes_no_difference(parrot):
    async def build(env):
        return [await managed(env, value) for value in (0.5, 1.5)]

    assert temperatures(await group_of_rows(parrot, build, scores=[1, 1])) == [0.5, 1.5]
    with pytest.raises(Unreachable, match=r"any of the temperatures 0\.5, 1\.5"):
        await group_of_rows(parrot, build, scores=[0, 1])


async def test_equal_tokens_are_told_apart_by_their_logprobs(url):
    async def build(env):
        calls = [record_completion(completion([5], [6], logprobs=[-value]), value) for value in (0.5, 1.5)]
        return [{"tokens": [5, 6], "masks": [-100, 6], "inference_logprobs": [1, *c.logprobs]} for c in calls]

    assert temperatures(await group_of_rows(url, build)) == [0.5, 1.5]


async def test_a_sequence_that_matches_no_call_needs_the_training_calls_to_agree(url):
    def after(*values):
        async def build(env):
            for value in values:
                await managed(env, value)
            return [{"tokens": [5, 6, 7], "masks": [-100, 6, 7]}]

        return group_of_rows(url, build)

    assert [(await after(*values)).temperature for values in ([0], [0, 1.2])] == [1, 1.2]
    with pytest.raises(Unreachable, match="any of the temperatures"):
        await after(0.5, 1.2)


async def test_a_stated_temperature_wins_with_a_warning(url, caplog):
    async def build(env):
        return [await managed(env, 0) | {"overrides": {"temperature": 0.9}}]

    assert (await group_of_rows(url, build)).temperature == 0.9
    assert "was not sampled at it" in caplog.text


async def test_a_sampling_field_is_named_only_if_it_skewed_trained_tokens(parrot, caplog):
    async def build(env):
        await retokenized(env, 1, chat=[{"role": "user", "content": "Grade."}], frequency_penalty=1)
        return [await retokenized(env, 1, extra_body={"min_p": 0.1})]

    await group_of_rows(parrot, build)
    assert ("min_p" in caplog.text, "frequency_penalty" in caplog.text) == (True, False)


@pytest.mark.parametrize("temperature", [0, 1e-4, -1, float("nan")])
async def test_a_default_temperature_that_cannot_be_trained_at_is_refused_except_in_evaluation(
    url, temperature
):
    env = atropos.BaseEnv(
        atropos.BaseEnvConfig(temperature=temperature), [atropos.APIServerConfig(base_url=url)]
    )
    await EnvRunner(env, 0, 1).start(training=False)
    with pytest.raises(DistaffError, match=r"env\.temperature is"):
        await EnvRunner(env, 0, 1).start()


def test_a_task_that_outlives_a_recording_adds_nothing_to_it():
    with recording_calls() as calls:
        context = contextvars.copy_context()
        context.run(record_completion, completion([5], [6]), 0.5)
    context.run(record_completion, completion([5], [6]), 1.5)
    assert [call.temperature for call in calls] == [0.5]


def test_an_atropos_trainer_gets_the_temperature_of_a_group_with_other_overrides():
    group = group_of([0, 1])
    group.temperature, group.overrides = 0.7, [{"set_advantage_to_zero": True}, None]
    assert as_atropos(SerializedGroup.of(group).to_bytes())["generation_params"] == {"temperature": 0.7}
