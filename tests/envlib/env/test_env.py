"""`BaseEnv` against the real embedded server, and against a scripted one for faults."""

import asyncio

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from envlib import (
    APIServerConfig,
    BaseEnv,
    BaseEnvConfig,
    DistaffError,
    Episode,
    ScoredDataGroup,
    tokenize_for_trainer,
)
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import Unreachable
from envlib.types.ticket import task_index
from tests.support import free_port, group_from, plain_logprobs, serving, tiny_model, tiny_tokenizer


async def runner_of(url, rollout=None, base=BaseEnv, **settings):
    class Env(base):
        def tasks(self, split):
            return ["a", "b", "c"] if split == "train" else ["x", "y"]

    if rollout:
        Env.rollout = staticmethod(rollout)
    config = BaseEnvConfig(**{"group_size": 3, "max_tokens": 5} | settings)
    runner = EnvRunner(Env(config, [APIServerConfig(base_url=url)]), seed=0, wait_timeout=0.5)
    await runner.start()
    return runner


async def one_call(task, policy):
    return Episode(reward=len((await policy.chat(task)).text))


async def test_the_trained_tokens_are_exactly_those_that_were_sampled(inference_url):
    calls = []

    async def rollout(task, policy):
        first = await policy.chat(
            [{"role": "system", "content": "S"}, {"role": "user", "content": task}], prefill="P"
        )
        second = await policy.complete(first.prompt_ids + first.token_ids + [9, 9])
        calls.append((first, second, await policy.chat("afresh")))
        return Episode(reward=0.5, metrics={"calls": 3})

    group = await group_from(await runner_of(inference_url, rollout), 0)
    assert (group.episodes, group.scores, group.metrics) == ([0, 0, 1, 1, 2, 2], [0.5] * 6, {"calls": 3})
    for first, second, third in calls:
        row = group.tokens.index(second.prompt_ids + second.token_ids)
        assert (
            group.masks[row]
            == [-100] * len(first.prompt_ids) + first.token_ids + [-100] * 2 + second.token_ids
        )
        assert group.tokens[row + 1] == third.prompt_ids + third.token_ids
        expected = plain_logprobs(tiny_model(), third.prompt_ids, third.token_ids, group.temperature)
        assert group.inference_logprobs[row + 1][len(third.prompt_ids) :] == pytest.approx(
            expected.tolist(), abs=1e-4
        )
        prompt = tiny_tokenizer().decode(first.prompt_ids)
        assert prompt.startswith("<start>system\nS<end>")
        assert prompt.endswith("<start>assistant\nP")


async def test_a_ticket_fixes_its_group_and_the_members_differ(inference_url):
    runner = await runner_of(inference_url, one_call)
    first, _, again = await asyncio.gather(
        group_from(runner, 4), group_from(runner, 5), group_from(runner, 4)
    )
    assert first.tokens == again.tokens
    assert len({tuple(row) for row in first.tokens}) == 3


def test_each_epoch_has_every_task_once_in_a_new_order():
    first, second = ([task_index("seed", start + n, 20) for n in range(20)] for start in (0, 20))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


async def crash(policy):
    await policy.chat("hello")
    raise KeyError("gold")


async def nan(policy):
    return Episode(reward=float("nan"))


async def bare_number(policy):
    return 1.0


async def no_call(policy):
    return Episode(reward=1.0)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (crash, "KeyError: 'gold'"),
        (nan, "ValueError: an episode's reward must be a finite number"),
        (bare_number, "DistaffError: rollout must return Episode"),
        (no_call, "DistaffError: rollout gave a reward without calling the policy"),
        (lambda policy: asyncio.sleep(600), "TimeoutError: not done after env.worker_timeout"),
        (lambda policy: policy.chat("long " * 2000), "PromptTooLong: a prompt of"),
    ],
)
async def test_a_failure_is_a_counted_error_and_never_a_reward(inference_url, fault, error):
    turns = iter([True, False, False])

    async def rollout(task, policy):
        return await (fault(policy) if next(turns) else one_call(task, policy))

    group = await group_from(await runner_of(inference_url, rollout, worker_timeout=3), 0)
    assert len(group.scores) == 2
    assert [text[: len(error)] for text in group.errors] == [error]


def test_an_episode_has_a_reward_or_an_error():
    with pytest.raises(ValueError, match="exactly one"):
        Episode(reward=0.0, error="Crash: x")


async def test_a_completion_gets_what_is_left_of_the_context(inference_url):
    async def rollout(task, policy):
        return Episode(reward=len((await policy.complete([5] * 1022, max_tokens=50)).token_ids))

    assert (await group_from(await runner_of(inference_url, rollout), 0)).scores == [2, 2, 2]


async def test_evaluation_is_greedy_on_held_out_tasks_and_leaves_errors_out(inference_url):
    seen = []

    async def rollout(task, policy):
        seen.append((task, policy.training))
        same = (await policy.chat(task)).token_ids == (await policy.chat(task)).token_ids
        return Episode(reward=same) if task == "x" else Episode(error="Grader: down")

    metrics = await (await runner_of(inference_url, rollout)).evaluation()
    assert metrics == {"reward": 1, "tasks": 1, "errors": 1}
    assert sorted(seen) == [("x", False), ("y", False)]


class InAtroposStyle(BaseEnv):
    async def get_next_item(self):
        return "fresh"

    async def collect_trajectories(self, item):
        chat = [{"role": "user", "content": item}]
        response = await self.server.chat_completion(messages=chat, n=2, max_tokens=4, temperature=1.2)
        group = ScoredDataGroup()
        group["tokens"], group["masks"], group["scores"] = [], [], []
        for choice in response.choices:
            row = tokenize_for_trainer(
                self.tokenizer, [*chat, {"role": "assistant", "content": choice.message.content}]
            )
            group["tokens"].append(row["tokens"])
            group["masks"].append(row["masks"])
            group["scores"].append(choice.index)
        return (group, ["later"]) if item == "fresh" else (None, [])

    async def evaluate(self):
        ask = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6, "split": "eval"}
        texts = {(await self.server.chat_completion(**ask)).choices[0].message.content for _ in range(2)}
        self.eval_metrics.append(("eval/distinct", len(texts)))

    async def wandb_log(self, wandb_metrics=None):
        await super().wandb_log(wandb_metrics | {"own": 2, "table": object()})


async def test_the_atropos_hooks(inference_url):
    runner = await runner_of(inference_url, base=InAtroposStyle)
    group, from_backlog = await group_from(runner, 0), await group_from(runner, 1)
    assert (group.scores, group.temperature, group.metrics) == ([0, 1], 1.2, {"own": 2})
    assert (
        tiny_tokenizer().decode(group.tokens[0][: group.masks[0].count(-100)]).endswith("<start>assistant\n")
    )
    assert from_backlog.errors == ["Skipped: collect_trajectories returned None"]
    assert await runner.evaluation() == {"distinct": 1, "own": 2}


async def test_collect_trajectory_makes_one_sequence_at_a_time(inference_url):
    class OneSequence(BaseEnv):
        async def collect_trajectory(self, item):
            return {"tokens": [5, 6], "masks": [-100, 6], "scores": 1}, []

    assert (await group_from(await runner_of(inference_url, base=OneSequence), 0)).tokens == [[5, 6]] * 3


def test_tokenize_for_trainer_does_not_train_an_ending_that_the_model_never_wrote():
    tokenizer, turn = (
        tiny_tokenizer(),
        [{"role": "user", "content": "q"}, {"role": "assistant", "content": "fox"}],
    )

    def trained(**options):
        masks = tokenize_for_trainer(tokenizer, turn * 2, **options)["masks"]
        return tokenizer.decode([token for token in masks if token != -100])

    assert trained() == "fox<end>"
    assert trained(train_on_all_assistant_turns=True, finish_reason="length") == "fox<end>fox"


def scripted(tiny_folder, responses):
    app, requests = FastAPI(), []
    app.get("/v1/models")(lambda: {"data": [{"id": tiny_folder}]})

    @app.post("/v1/completions")
    async def complete(request: dict):
        requests.append(request)
        response = responses[min(len(requests), len(responses)) - 1]
        good = {
            "text": "a",
            "token_ids": [5, 6],
            "logprobs": {"token_logprobs": [-1, -2]},
            "finish_reason": "stop",
        }
        return JSONResponse({}, response) if isinstance(response, int) else {"choices": [good | response]}

    return serving(app), requests


async def test_a_busy_server_is_asked_again_with_every_sampling_field(tiny_folder):
    server, requests = scripted(tiny_folder, [503, {}])
    with server as url:
        group = await group_from(await runner_of(url, one_call), 0, version=4)
    assert (len(requests), group.errors, group.versions[0][-2:]) == (4, [], [4, 4])
    assert {"temperature": 0.7, "top_p": 1, "top_k": 0, "repetition_penalty": 1}.items() <= requests[
        0
    ].items()


async def test_a_short_list_of_logprobs_is_refused_and_not_padded(tiny_folder):
    with scripted(tiny_folder, [{"logprobs": {"token_logprobs": [-1]}}])[0] as url:
        group = await group_from(await runner_of(url, one_call), 0)
    assert group.tokens == []
    assert "2 tokens came with 1 log-probabilities" in group.errors[0]


async def test_a_server_that_cannot_be_trained_from_ends_the_command(tiny_folder, inference_url):
    with (
        scripted(tiny_folder, [{"token_ids": None}])[0] as url,
        pytest.raises(Unreachable, match="no token ids"),
    ):
        await group_from(await runner_of(url, one_call), 0, version=0)
    with pytest.raises(Unreachable, match=r"version is 'default', so it does not hold the trainer's weights"):
        await group_from(await runner_of(inference_url, one_call), 0, version=3)
    with pytest.raises(DistaffError, match="distaff infer"):
        await runner_of(f"http://127.0.0.1:{free_port()}", one_call)
