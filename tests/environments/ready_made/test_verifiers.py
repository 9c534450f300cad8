"""verifiers' pins clash with Distaff's test environment, so these tests run under another Python."""

import contextlib
import importlib.metadata
import os
import re
import sys

import pytest
from fastapi import FastAPI

from environments.verifiers import Verifiers
from envlib import DistaffError
from tests.environments.ready_made.support import (
    LIBRARIES,
    answering,
    assert_trained,
    distaff,
    processed,
    python_with,
    write_config,
)
from tests.support import ROOT, finished, group_from, runner_for, scripted, serving

CURRENT, OLD = (str(LIBRARIES / name) for name in ("current_taskset.py", "old_environment.py"))
VERSION = None
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    VERSION = importlib.metadata.version("verifiers")
IS_OLD = VERSION == "0.3.1"
TASK = OLD if IS_OLD else CURRENT

pytestmark = pytest.mark.ready_made


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("PRIME_INFERENCE_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


class TestFromOutside:
    __test__ = VERSION is None

    @pytest.mark.parametrize(("venv", "count"), [("verifiers", 11), ("verifiers-old", 6)])
    def test_under_each_release(self, venv, count):
        command = ["-m", "pytest", "-q", "-m", "ready_made", "-p", "no:cacheprovider", __file__]
        status, output = finished(python_with(venv), *command, cwd=ROOT)
        assert status == 0, output
        assert re.search(rf"\b{count} passed", output)


class TestBothApis:
    __test__ = VERSION is not None

    async def test_process_and_evaluate_give_the_librarys_rewards(self, tiny_folder, tmp_path):
        settings = {"task": TASK, "size": 40}
        with answering(tiny_folder, lambda message: message * 2) as url:
            groups = await processed(Verifiers, url, tmp_path / "d.jsonl", **settings)
            runner = await runner_for(Verifiers, url, **settings)
            metrics = await runner.evaluation()
        for group in groups:
            assert group["scores"] == [len(chat[0]["content"]) for chat in group["messages"]] != []
        assert metrics["errors"] == 0 and 6 <= metrics["reward"] <= 7
        training, held_out = ({task.text for task in runner.env.tasks(split)} for split in ("train", "eval"))
        assert held_out and len(training) + len(held_out) == len(training | held_out) == 40

    async def test_a_failed_grader_or_call_is_an_error(self, tiny_folder):
        for context, error in [(2048, "the grader is down"), (4, "PromptTooLong")]:
            with scripted(tiny_folder, lambda prompt: "crash<end>", context) as (url, _):
                group = await group_from(await runner_for(Verifiers, url, task=TASK, size=9, group_size=2), 0)
            assert group.scores == []
            assert [error in text for text in group.errors] == [True, True]

    async def test_the_other_api_gives_the_install_command(self):
        with pytest.raises(DistaffError, match=r"pip install 'verifiers"):
            await runner_for(Verifiers, task=CURRENT if IS_OLD else OLD)

    def test_the_doctor_samples_it_and_it_trains_and_resumes(self, tiny_folder, tmp_path):
        env = {"type": "verifiers", "task": os.path.relpath(TASK, tmp_path), "group_size": 4, "size": 40}
        config = write_config(tmp_path, tiny_folder, env | {"max_tokens": 8, "eval_tasks": 2})
        output = distaff(sys.executable, "doctor", config, cwd=tmp_path, status=1)
        faults = set(output.strip().rpartition("before training: ")[2].split(", "))
        assert faults <= {"length limit", "reward and length"}  # a random model, rewarded for length
        for steps in (1, 2):
            distaff(sys.executable, "run", config, f"--set=trainer.steps={steps}", cwd=tmp_path)
            assert_trained(tmp_path / "runs/run", steps, "verifiers")


class TestOldApi:
    __test__ = IS_OLD

    async def test_a_function_may_compare_the_group(self, tiny_folder):
        with answering(tiny_folder, lambda message: "ab") as url:
            runner = await runner_for(Verifiers, url, task=OLD, options={"compare": True}, group_size=3)
            assert (await group_from(runner, 0)).scores == [1, 2, 3]

    async def test_a_judge_in_the_cloud_is_refused(self):
        with pytest.raises(DistaffError, match="would call its vendor"):
            await runner_for(Verifiers, task=OLD, options={"judge": True})


class TestCurrentApi:
    __test__ = VERSION is not None and not IS_OLD

    async def test_a_tool_is_called(self, tiny_folder):
        def reply(prompt):
            call = '<tool_call>{"name": "adder_add", "arguments": {"a": 4000, "b": 321}}</tool_call>'
            return ("done" if "4321" in prompt else call) + "<end>"

        options = {"taskset": {"task": {"tools": True}}, "agent": {"max_turns": 3}}
        with scripted(tiny_folder, reply, 10**5) as (url, _):
            runner = await runner_for(Verifiers, url, task=CURRENT, options=options, size=9, group_size=2)
            group = await group_from(runner, 0)
        assert (group.errors, group.scores) == ([], [2, 2])

    async def test_a_simulated_user_is_not_trained(self, tiny_folder):
        app = FastAPI()
        message = {"role": "assistant", "content": "Hello from the user"}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": choices}
        app.post("/v1/chat/completions")(lambda: reply)
        with serving(app) as user, answering(tiny_folder, lambda message: "abcd") as url:
            client = {"type": "eval", "base_url": f"{user}/v1", "api_key_var": "NONE"}
            options = {"id": "user_sim", "user": {"model": "m", "client": client, "max_turns": 2}}
            runner = await runner_for(Verifiers, url, task=CURRENT, options=options, size=9, group_size=2)
            group = await group_from(runner, 0)
        assert (group.errors, set(group.scores)) == ([], {2})
        turns = {(turn["role"], turn["content"]) for chat in group.messages for turn in chat}
        assert turns == {("user", "Hello from the user"), ("assistant", "abcd")}

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"agent": {"runtime": {"type": "prime"}}}, "agent.runtime is in the cloud"),
            ({"agent": {"harness": {"id": "bash"}}}, "runs the model's commands"),
            ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "would call its vendor"),
            ({"id": "user_sim"}, "2 of assistant, user have no client"),
            ({"taskset": {"colour": 1}}, "colour"),
        ],
    )
    async def test_what_is_unsafe_or_unknown_is_refused(self, options, words):
        with pytest.raises(DistaffError, match=words):
            await runner_for(Verifiers, task=CURRENT, options=options, size=9)
