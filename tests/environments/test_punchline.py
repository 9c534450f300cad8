import asyncio
import json
import math
import threading
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import transformers

from environments.punchline import Punchline, contains, recall
from environments.punchline_tasks.fixed_reasoning import FixedReasoning
from environments.punchline_tasks.posts import Joke, read_jokes
from environments.punchline_tasks.reward import Judge
from envlib import DistaffError, PromptTooLong, ScriptedPolicy
from envlib.runtime.errors import Unreachable
from modellib import scoring
from tests.support import (
    PRETRAINED_BASE,
    embedded,
    group_from,
    plain_logprobs,
    real_data,
    runner_for,
    save_tiny,
    scripted,
    tiny_model,
    tiny_tokenizer,
    tuned_model,
)

POST = {"id": "a", "title": " Why did the clock blush? ", "selftext": "Someone saw its hands. ", "score": 75}
CASES = [
    (
        Joke(0, "Why did the clock blush?", "Someone saw its hands."),
        "A clock has hands, and someone saw them.",
    ),
    (Joke(0, "Why did the clock blush?", "Someone saw its hands."), "Tax forms are due in April. " * 9),
    (Joke(1, "What do cows drink?", "Milk"), "They make milk, so it must be Milk"),
    (Joke(2, "How does a café float? 🙂", "On a crêpe raft"), "A thin pancake, a crêpe,\nmakes a raft."),
]


@pytest.fixture
def settings(tmp_path, tiny_folder):
    (tmp_path / "jokes.jsonl").write_text(json.dumps(POST))
    return {
        "data": str(tmp_path / "jokes.jsonl"),
        "reward_model": tiny_folder,
        "held_out": 0,
        "group_size": 2,
    }


@torch.no_grad()
def direct_reward(model, tokenizer, joke, reasoning):
    """A pass of the stock model for each token of the punchline."""

    def perplexity(context):
        ids, gold = (
            tokenizer.encode(context),
            tokenizer.encode(f" {joke.punchline}", add_special_tokens=False),
        )
        values = [
            model(torch.tensor([ids + gold[:place]]), logits_to_keep=1)
            .logits[0, -1]
            .log_softmax(-1)[token]
            .item()
            for place, token in enumerate(gold)
        ]
        return math.exp(-sum(values) / len(values))

    helped = perplexity(f"Question: {joke.question}\nReasoning: {reasoning}\nAnswer:")
    return max(0, 1 - helped / perplexity(f"Question: {joke.question}\nAnswer:"))


async def test_the_reward_equals_a_direct_computation_locally_and_through_an_endpoint(settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED_BASE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED_BASE)
    assert len(tokenizer.encode(" Milk")) == 1
    expected = [direct_reward(model, tokenizer, *case) for case in CASES]
    assert sum(0.05 < reward < 1 for reward in expected) >= 3
    with embedded(PRETRAINED_BASE) as url:
        for place in ({"reward_device": "cpu"}, {"reward_base_url": url}):
            env = (await runner_for(Punchline, **settings | place | {"reward_model": PRETRAINED_BASE})).env
            graded = [env.grade(joke, f"<think> {reasoning}\n</think>Ha") for joke, reasoning in CASES]
            assert [one.reward for one in await asyncio.gather(*graded)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "granite", "gemma2", "lfm2"])
def test_a_padded_batch_scores_as_each_text_alone(kind):
    texts = [([5], [6]), (list(range(9, 40)), [7, 8, 9]), ([3, 4], list(range(50, 60)))]
    for found, text in zip(scoring.continuation_logprobs(tuned_model(kind), texts), texts, strict=True):
        assert found == pytest.approx(plain_logprobs(tiny_model(kind), *text, 1).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "output", ["", "no tags", "<think>open", "<think> \n</think>", "</think>x<think>", "x</think>"]
)
async def test_no_reasoning_gets_minus_one(settings, output):
    env = (await runner_for(Punchline, **settings)).env
    assert (await env.grade(env.jokes[0], output)).reward == -1


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("template_opens", "coach"), [(False, False), (True, False), (False, True), (True, True)]
)
async def test_only_the_reasoning_is_trained_as_it_was_sampled(
    settings, tmp_path, special, template_opens, coach
):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    if template_opens:
        tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", "assistant\n<think>\n")
    tokenizer.save_pretrained(tmp_path / "policy")
    thought = "<think>" * (not template_opens and not coach) + "someone saw ITS hands!</think>"
    with scripted(str(tmp_path / "policy"), lambda prompt: thought + "Its own joke.") as (url, requests):
        group = await group_from(await runner_for(Punchline, url, **settings, coach=coach), 0)
    prompt, sampled = requests[0]["prompt"], tokenizer.encode(thought)
    assert (group.tokens[0], group.masks[0]) == (prompt + sampled, [-100] * len(prompt) + sampled)
    assert tokenizer.decode(group.tokens[0]).rpartition("assistant")[2].count("<think>") == 1
    assert tokenizer.decode(prompt).startswith("<start>system\n")
    assert group.metrics == {"reasoned": 1, "has_punchline": 1}


def test_a_punchline_is_contained_only_as_whole_words():
    assert [contains(text, "A stick.") for text in ("It is the STICK!", "sticky", "")] == [True, False, False]


async def test_the_model_runs_in_batches_off_the_event_loop_with_one_baseline(settings, monkeypatch):
    batches, real, loop_ran = [], scoring.continuation_logprobs, threading.Event()

    def watched(model, texts):
        batches.append(len(texts))
        assert loop_ran.wait(60), "the event loop was blocked"
        return real(model, texts)

    monkeypatch.setattr(scoring, "continuation_logprobs", watched)
    env = (await runner_for(Punchline, **settings)).env
    for _ in range(2):
        group = asyncio.gather(*(env.grade(env.jokes[0], f"<think>{n}</think>") for n in range(8)))
        while not batches:
            await asyncio.sleep(0)
        loop_ran.set()
        await group
    assert batches == [9, 8]


async def test_a_failure_of_the_reward_model_is_an_error_and_is_not_remembered():
    class Flaky:
        tokenizer, context, values = tiny_tokenizer(), 200, iter([math.nan, -1.0])

        async def logprobs(self, texts):
            return [[next(self.values)]] * len(texts)

    judge, joke = Judge(Flaky()), CASES[0][0]
    with pytest.raises(FloatingPointError):
        await judge.reward(joke, "x")
    with pytest.raises(DistaffError, match="reward model's context is 200"):
        await judge.reward(joke, "x" * 200)
    assert await judge.reward(joke, "x") == 0


async def test_the_server_in_training_cannot_be_the_reward_model(settings, tmp_path):
    with embedded(save_tiny(tmp_path / "model")) as url:
        runner = await runner_for(Punchline, url, **settings | {"reward_model": None, "reward_base_url": url})
        with pytest.raises(Unreachable, match="must be frozen"):
            await group_from(runner, 0, version=0)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"score": "1,204"}, True),
        ({"score": 75.0}, True),
        ({"score": "1.18E+02"}, True),
        ({"title": "Whatever next?", "selftext": 42}, True),
        *(({"score": score}, False) for score in (74, None, "NaN")),
        *(
            ({"title": title}, False)
            for title in ("why so?", "Who is it?", "Why so", "Why (so)?", "Why [so]?")
        ),
        *(
            ({"selftext": text}, False)
            for text in (" ", None, "[removed]", "[deleted]", "a\n", "a\rb", "a; b")
        ),
    ],
)
def test_the_filter(tmp_path, change, kept):
    (tmp_path / "jokes.json").write_text(json.dumps([POST, POST | change]))
    first, *others = read_jokes(str(tmp_path), 75)
    assert (first, len(others)) == (Joke("a", "Why did the clock blush?", "Someone saw its hands."), kept)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title,selftext,score\nWhy?,So,lots", "line 2: score must be a whole number"),
        ("title,selftext,score\nWhy?,So,3", "passes the filter: 1 with a score under 75"),
        ("title,body,score\nWhy?,So,99", "has no column selftext"),
    ],
)
def test_bad_data_is_named(tmp_path, content, message):
    (tmp_path / "jokes.csv").write_text(content)
    with pytest.raises(DistaffError, match=message):
        read_jokes(str(tmp_path), 75)


def test_the_filter_on_real_posts():
    assert len(read_jokes(str(real_data("jokes/jokes.csv")), 75)) == 187


async def test_the_baseline_is_the_fixed_reasoning_with_the_best_mean():
    class Table:
        def __init__(self):
            self.calls = 0

        async def reward(self, joke, reasoning):
            self.calls += 1
            if self.calls == 1:
                raise Unreachable("down")
            if joke.id == "long":
                raise PromptTooLong("too long")
            return {"lucky": [0.9, 0, 0.1], "steady": [0.5, 0.6, 0.7]}[reasoning][joke.id]

    first, second, other, long = (Joke(key, f"Why {key}?", "So.") for key in (0, 1, 2, "long"))
    baseline = FixedReasoning(table := Table(), ["lucky", "steady"], [first, second, long])
    with pytest.raises(Unreachable):
        await baseline.reward(first)
    assert await asyncio.gather(*map(baseline.reward, [first, second, other])) == [0.5, 0.6, 0.7]
    assert table.calls == 6 + 6 + 1
    with pytest.raises(PromptTooLong):
        await baseline.reward(long)


async def test_the_baseline_takes_tasks_that_cannot_be_sliced_or_hashed(settings, tiny_folder):
    class Own(Punchline):
        def tasks(self, split):
            return deque(SimpleNamespace(question=j.question, punchline=j.punchline) for j in self.jokes)

    baselines = []
    for cls in (Punchline, Own):
        env = (await runner_for(cls, **settings | {"held_out": 1, "tokenizer_name": tiny_folder})).env
        policy = ScriptedPolicy("<think>Hands?</think>", training=False, tokenizer=env.tokenizer)
        baselines.append((await env.rollout(env.cached_tasks("eval")[0], policy)).metrics["baseline"])
    assert baselines[1] == pytest.approx(baselines[0], abs=1e-4)


@pytest.mark.parametrize("training", [False, True])
async def test_evaluation_reports_the_baseline(settings, tiny_folder, training):
    texts = ["Someone saw its hands.", "What?", "its hands its hands"]
    settings |= {"held_out": 1, "fixed_reasonings": texts, "tokenizer_name": tiny_folder}
    env = (await runner_for(Punchline, **settings)).env
    policy = ScriptedPolicy("<think>Hands?</think>", training=training, tokenizer=env.tokenizer)
    episode = await env.rollout(env.jokes[0], policy)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    best = max(direct_reward(model, env.tokenizer, env.jokes[0], text) for text in texts)
    assert best > 0
    assert episode.metrics.get("punchline_recall") == (None if training else 0.25)
    assert episode.metrics.get("baseline") == (None if training else pytest.approx(best, abs=1e-4))


@pytest.mark.parametrize(
    ("reasoning", "share"), [("the clock", 0), ("Its HANDS!", 0.5), ("hands, its, saw someone", 1)]
)
def test_recall_counts_a_punchline_that_is_given_away_in_other_words(reasoning, share):
    assert recall(reasoning, Joke(0, "Why did the clock blush?", "Someone saw its clock hands.")) == share
