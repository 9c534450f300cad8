import itertools
import json
import sys
from collections import Counter

import pytest
import reasoning_gym
from pydantic import ValidationError

from environments.reasoning_gym import ReasoningGym
from envlib import DistaffError, ScriptedPolicy
from envlib.types.ticket import task_index
from tests.environments.ready_made.support import answering, processed
from tests.support import ROOT, finished, group_from, runner_for

SAMPLE = ["chain_sum", "countdown", "graph_color", "gsm_symbolic"]
GENERATORS = [
    pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.ready_made)
    for name in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
]
EASY = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def solve(question):
    return f"<answer>{eval(question.rpartition(':')[2].strip(' ='))}</answer>"


def test_there_are_a_hundred_generators():
    assert len(GENERATORS) >= 100


@pytest.mark.parametrize("name", GENERATORS)
async def test_process_gives_the_librarys_rewards(name, tiny_folder, tmp_path):
    settings = {"task": name, "eval_tasks": 1, "size": 50}
    env = (await runner_for(ReasoningGym, **settings)).env
    entry = env.tasks("train")[task_index("0/reasoning_gym", 0, 50)].entry
    gold = str(entry["answer"] or entry["metadata"].get("example_correct_answer") or "{}")
    if name == "graph_color":
        gold = json.dumps(entry["metadata"]["possible_answer"])
    wrong = "[]" if name == "boxnet" else "17"  # that grader raises an exception for a number
    replies = [f"So <answer>{gold}</answer>", f"<answer>{wrong}</answer>", gold]
    script, score = iter(replies), reasoning_gym.create_dataset(name, size=1, seed=0).score_answer
    with answering(
        tiny_folder, lambda question: next(script) if question == entry["question"] else ""
    ) as url:
        (group,) = await processed(
            ReasoningGym, url, tmp_path / "d.jsonl", group_size=3, total_steps=1, **settings
        )
    expected = {reply: score(reasoning_gym.utils.extract_answer(reply), entry) for reply in replies}
    assert group["errors"] == []
    assert (
        dict(zip((chat[-1]["content"] for chat in group["messages"]), group["scores"], strict=True))
        == expected
    )
    assert entry["answer"] is None or expected[replies[0]] == 1


async def test_no_held_out_question_is_generated_for_training():
    env = (await runner_for(ReasoningGym, task="chain_sum", options=EASY, eval_tasks=500)).env
    held_out = [problem.entry["question"] for problem in env.tasks("eval")]
    training = {problem.entry["question"] for problem in env.tasks("train")[:1500]}
    assert len(set(held_out)) == len(held_out) > 20
    assert len(training) > 120
    assert training.isdisjoint(held_out)


async def test_a_mix_follows_its_weights_and_options():
    task = {"chain_sum": {"weight": 3} | EASY, "leg_counting": 1}
    env = (await runner_for(ReasoningGym, task=task, eval_tasks=20)).env
    assert Counter(problem.generator for problem in env.tasks("eval")) == {"chain_sum": 15, "leg_counting": 5}
    sums = [problem for problem in env.tasks("train")[:400] if problem.generator == "chain_sum"]
    assert 270 < len(sums) < 330
    assert {problem.entry["metadata"]["num_terms"] for problem in sums} == {2}


async def test_a_curriculum_rises_on_success_and_survives_a_resume(tiny_folder, tmp_path):
    settings = {
        "task": "chain_sum",
        "curriculum": True,
        "level_up_groups": 3,
        "max_level": 2,
        "max_episodes": 2,
    }

    async def levels(url, name, *totals):
        for total in totals:
            groups = await processed(
                ReasoningGym, url, tmp_path / name, total_steps=total, eval_tasks=0, **settings
            )
        return [group["metrics"]["level/chain_sum"] for group in groups]

    with answering(tiny_folder, solve) as url:
        assert (
            await levels(url, "whole", 10)
            == await levels(url, "resumed", 2, 4, 10)
            == [0] * 3 + [1] * 3 + [2] * 4
        )
        (tmp_path / "whole").unlink()
        assert await levels(url, "whole", 1) == [0]
    with answering(tiny_folder, lambda question: "<answer>x</answer>") as url:
        assert await levels(url, "failing", 5) == [0] * 5
    env = (await runner_for(ReasoningGym, eval_tasks=9, **settings)).env
    assert Counter(problem.level for problem in env.tasks("eval")) == {0: 3, 1: 3, 2: 3}


async def test_a_grader_that_raises_gives_an_error(tiny_folder):
    with answering(tiny_folder, lambda question: "<answer>banana</answer>") as url:
        runner = await runner_for(ReasoningGym, url, task="prime_factorization", group_size=2, eval_tasks=0)
        group = await group_from(runner, 0)
    assert (group.scores, [error.partition(":")[0] for error in group.errors]) == ([], ["ValueError"] * 2)


async def test_a_direct_answer_and_partial_credit():
    for partial, prefix in itertools.product((True, False), ("", "It is ")):
        env = (await runner_for(ReasoningGym, task="chain_sum", direct=True, partial_credit=partial)).env
        gold = (task := env.tasks("train")[0]).entry["answer"]
        episode = await env.rollout(task, ScriptedPolicy(f"{prefix}{gold}</answer><answer>x</answer>"))
        assert episode.reward == (len(gold) / len(prefix + gold) if partial else not prefix)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "sums"}, "no generator 'sums'"),
        ({"options": {"terms": 2}}, "no option 'terms'. It has: min_terms"),
        ({"options": {"min_terms": 0}}, "refuses its settings"),
        ({"options": {"max_terms": 3}, "level": 1}, "sets max_terms"),
        ({"level": 40}, "last level of chain_sum is 10"),
        ({"max_level": 2}, "needs `env.curriculum: true`"),
        ({"task": {"chain_sum": 0}}, "above 0"),
    ],
)
async def test_a_setting_that_cannot_apply_is_refused(settings, words):
    with pytest.raises((DistaffError, ValidationError), match=words):
        await runner_for(ReasoningGym, **{"task": "chain_sum"} | settings)


@pytest.mark.ready_made
def test_the_file_runs_as_a_script_although_it_has_the_librarys_name(tiny_folder, tmp_path):
    with answering(tiny_folder, solve) as url:
        flags = ["--env.task", "chain_sum", "--env.eval_tasks", 3, "--openai.base_url", url]
        status, output = finished(
            sys.executable, ROOT / "environments/reasoning_gym.py", "evaluate", *flags, cwd=tmp_path
        )
    assert status == 0, output
    assert json.loads(output.splitlines()[-1])["reward"] == 1
