"""Several samples for each held-out task, and pass@k."""

import itertools
import json
import statistics
from collections import Counter

import pytest

from envlib import BaseEnv, Episode
from envlib.commands.evaluate import evaluate
from envlib.env.evaluation import pass_at_k
from envlib.storage.journal import settings_path
from tests.support import json_lines, runner_for, scripted


@pytest.mark.parametrize("samples", [1, 2, 5, 6])
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(samples):
    for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
        subsets = itertools.combinations([n < passed for n in range(samples)], k)
        assert pass_at_k(samples, passed, k) == pytest.approx(statistics.mean(map(any, subsets)))


class Counted(BaseEnv):
    """Of the samples of task n, the first n get a reward of 1 and the others 0.5."""

    fails = ()

    async def setup(self):
        self.seen = Counter()

    def tasks(self, split):
        return [0, 1, 3, 6]

    async def rollout(self, task, policy):
        self.seen[task] += 1
        number = self.seen[task]
        await policy.chat(f"task {task}")
        if (task, number) in self.fails:
            raise KeyError("grader")
        return Episode(reward=1 if number <= task else 0.5)


@pytest.fixture
def server(tiny_folder):
    with scripted(tiny_folder, lambda prompt: "x") as pair:
        yield pair


async def test_the_metrics_follow_the_closed_form_with_a_standard_error_over_tasks(server):
    url, requests = server
    runner = await runner_for(Counted, url, eval_samples=6, eval_temperature=0.6, eval_top_p=0.9)
    metrics = await runner.evaluation()
    means = [0.5, 3.5 / 6, 4.5 / 6, 1]
    expected = {"reward": statistics.mean(means), "reward_stderr": statistics.stdev(means) / 2}
    by_k = {1: [0, 1 / 6, 1 / 2, 1], 2: [0, 1 / 3, 4 / 5, 1], 4: [0, 2 / 3, 1, 1], 6: [0, 1, 1, 1]}
    for k, values in by_k.items():
        expected |= {f"pass@{k}": statistics.mean(values), f"stderr_pass@{k}": statistics.stdev(values) / 2}
    assert metrics == pytest.approx(expected | {"tasks": 4, "errors": 0})
    assert {(request["temperature"], request["top_p"]) for request in requests} == {(0.6, 0.9)}
    assert len({request["seed"] for request in requests}) == 24
    await runner.groups(0)
    assert (requests[-1]["temperature"], requests[-1]["top_p"]) == (0.7, 1)


async def test_a_failed_episode_neither_passes_nor_fails(server):
    runner = await runner_for(Counted, server[0], eval_samples=2, eval_temperature=1)
    runner.env.fails = [(0, 1)]
    metrics = await runner.evaluation()
    assert [metrics[name] for name in ("tasks", "errors", "pass@1", "pass@2")] == [4, 1, 2.5 / 4, 1]


async def test_one_sample_has_no_pass_at_k_and_the_threshold_is_a_setting(server):
    assert "pass@1" not in await (await runner_for(Counted, server[0])).evaluation()
    runner = await runner_for(Counted, server[0], eval_samples=2, eval_temperature=1, pass_reward=0.5)
    assert (await runner.evaluation())["pass@1"] == 1


async def test_more_samples_extend_saved_predictions_and_another_temperature_does_not(server, tmp_path):
    (url, requests), path = server, tmp_path / "saved.jsonl"
    for samples, total in [(2, 8), (3, 12), (1, 12)]:
        await evaluate(await runner_for(Counted, url, eval_samples=samples, eval_temperature=1), path)
        assert len(requests) == len(json_lines(path)) == total
    assert Counter(line["format"] for line in json_lines(path)) == {1: 4, 3: 8}
    # The first release saved no temperature, and was always greedy.
    saved = json.loads(settings_path(path).read_text())
    del saved["settings"]["env.eval_temperature"]
    settings_path(path).write_text(json.dumps(saved))
    await evaluate(await runner_for(Counted, url, eval_temperature=1), path)
    assert len(json_lines(tmp_path / "saved_1.jsonl")) == 4
