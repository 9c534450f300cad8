"""A run keeps the episodes of its own evaluations, within limits, and never those of lost weights."""

import json
from unittest.mock import AsyncMock

import pytest

from envlib import BaseEnv, DistaffError, Episode
from envlib.commands.serve import _evaluate
from envlib.env import transcripts
from envlib.storage.held_out import MAX_EVALUATIONS, Header, read_header, save_evaluation
from envlib.types.episode import RecordedTrace
from tests.support import json_lines, runner_for


class Words(BaseEnv):
    reward = 1.0

    def tasks(self, split):
        return [{"id": word} for word in ("one", "two", "bad")]

    async def rollout(self, task, policy):
        await policy.agent("first").chat(f"{task['id']} please")
        await policy.agent("second").chat("again please")
        if task["id"] == "bad":
            raise KeyError("grader")
        return Episode(rewards={"first": self.reward, "second": 0}, answer=[1, "\ud83d"])


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "rollouts.db").touch()
    return tmp_path


async def evaluated(runner, run_dir, step):
    """Returns the metrics that were posted, and the lines that were kept."""
    await _evaluate(runner, api := AsyncMock(), step, run_dir)
    return api.acall.call_args.args[1].metrics, json_lines(run_dir / f"held_out/step_{step:06d}/words.jsonl")


@pytest.fixture
async def runner(url):
    runner = await runner_for(Words, url, eval_samples=2, eval_temperature=1)
    evaluation = runner.evaluation
    runner.evaluation = lambda step: evaluation()  # the scripted server reports no weight version
    return runner


async def test_every_player_and_error_is_kept_and_a_repeated_step_is_sampled_again(runner, run_dir):
    for step in (0, 2, 4):
        metrics, (header, *episodes) = await evaluated(runner, run_dir, step)
    assert (header["metrics"], header["episodes"], len(set(header["task_digests"]))) == (metrics, 6, 3)
    assert [(one["id"], one["sample"], one.get("reward"), one.get("error")) for one in episodes[2:5]] == [
        ("two", 0, 0.5, None),
        ("two", 1, 0.5, None),
        ("bad", 0, None, "KeyError: 'grader'"),
    ]
    texts = {name: [message["content"] for message in chat] for name, chat in episodes[2]["chats"].items()}
    assert texts == {"first": ["two please", "two"], "second": ["again please", "again"]}

    runner.env.reward = 3
    metrics, (_, first, *_) = await evaluated(runner, run_dir, 2)
    assert (metrics["reward"], first["reward"]) == (1.5, 1.5)
    assert sorted(path.name for path in (run_dir / "held_out").iterdir()) == ["step_000000", "step_000002"]


async def test_the_limits_on_what_is_kept_leave_the_metrics_whole(runner, run_dir, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_TASKS", 1)
    monkeypatch.setattr(transcripts, "MAX_SAMPLES", 1)
    metrics, (header, *episodes) = await evaluated(runner, run_dir, 0)
    assert (metrics["tasks"], metrics["errors"], header["episodes"], len(episodes)) == (2, 2, 6, 1)


async def test_a_folder_that_cannot_be_written_costs_only_a_warning(runner, run_dir, caplog):
    metrics, lines = await evaluated(runner, run_dir / "elsewhere", 0)
    assert (metrics["reward"], lines, (run_dir / "elsewhere").exists()) == (0.5, [], False)
    (run_dir / "held_out").touch()
    assert (await evaluated(runner, run_dir, 0))[0]["reward"] == 0.5
    assert "this machine cannot see" in caplog.text and "of step 0 were not kept" in caplog.text


@pytest.mark.parametrize(("count", "length"), [(1, 1_000_000), (500, 300)])
def test_long_chats_are_cut_to_their_share_and_keep_both_ends(count, length):
    kept, trace = transcripts.Transcripts(), RecordedTrace()
    middle = [{"role": "user", "content": f"start{'x' * length}end"}] * count
    trace.messages = [*middle, {"role": "assistant", "content": "short"}]
    kept.begin(range(1000), 8)
    kept.add_chats(0, 0, {"": [trace]})
    kept.add_result(0, 0, "id", Episode(reward=1, output="y" * 10**6))
    (entry,) = kept.entries()
    first, *_, last = chat = entry["chats"][""]
    assert sum(len(message["content"]) for message in chat) + len(entry["output"]) <= 4_000_000 / 1024
    assert (first["content"][:5], first["content"][-3:], last["content"]) == ("start", "end", "short")
    assert ("characters left out" in first["content"], len(chat)) == (True, min(count + 1, 40))


def test_a_call_with_a_lone_surrogate_or_a_malformed_one_is_kept_as_text():
    call = {"function": {"name": "f", "arguments": r'{"a": "\ud83d"}'}}
    message = transcripts.plain_message({"role": "assistant", "tool_calls": [call]})
    assert message["tool_calls"] == [{"name": "f", "arguments": '{"a": "\ufffd"}'}]
    assert transcripts.plain_message({"tool_calls": [7]}) == {"role": "", "content": '{"tool_calls": [7]}'}


def test_a_long_run_keeps_its_first_and_last_evaluation_and_a_spread_between(tmp_path):
    for step in range(101):
        save_evaluation(tmp_path, Header(env="e", step=step, metrics={}, task_digests=[], episodes=0), [])
    paths = sorted(tmp_path.glob("held_out/*/e.jsonl"))
    steps = [read_header(path).step for path in paths]
    assert (len(steps), steps[0], steps[-1]) == (MAX_EVALUATIONS, 0, 100)
    assert max(map(int.__sub__, steps[1:], steps)) <= 6
    paths[0].write_text(json.dumps({"format": 2}))
    with pytest.raises(DistaffError, match=r"e\.jsonl has format 2"):
        read_header(paths[0])
