"""Against a scripted server, and with `make test-ready-made` against the library's own too."""

import contextlib
import json
import re
import sys

import pytest
from fastapi import FastAPI, WebSocket

from environments.openenv import OpenEnv
from envlib import DistaffError, ScriptedPolicy
from tests.environments.ready_made.support import (
    LIBRARIES,
    answering,
    assert_trained,
    distaff,
    processed,
    python_with,
    write_config,
)
from tests.support import free_port, group_from, runner_for, serving, started, wait_for_health


def scripted_echo():
    """Answers as `libraries/echo_server.py` does."""
    app, sessions = FastAPI(), []
    app.get("/schema")(lambda: {"action": {"properties": {"metadata": {}, "text": {"type": "string"}}}})

    def error(code, field=None):
        problems = [{"loc": [field], "msg": "Input should be a valid string"}] if field else []
        return {"type": "error", "data": {"code": code, "message": "failed", "errors": problems}}

    @app.websocket("/ws")
    async def session(socket: WebSocket):
        await socket.accept()
        if sessions:
            await socket.send_json(error("CAPACITY_REACHED"))
            return await socket.close()
        sessions.append(turns := [])
        try:
            while (request := await socket.receive_json())["type"] != "close":
                text = request["data"].get("text")
                if request["type"] == "reset":
                    data = {"observation": {"message": f"Say something about {request['data']['seed']}."}}
                elif not isinstance(text, str) or text == "bad observation":
                    await socket.send_json(
                        error("VALIDATION_ERROR", "message" if text == "bad observation" else "text")
                    )
                    continue
                elif text == "crash":
                    await socket.send_json(error("EXECUTION_ERROR"))
                    continue
                else:
                    turns.append(text)
                    data = {
                        "observation": {"message": "Go on."},
                        "reward": len(text),
                        "done": len(turns) == 2,
                    }
                await socket.send_json({"type": "observation", "data": data})
        finally:
            sessions.clear()

    return app


@contextlib.contextmanager
def real_server(name, folder):
    port, log = free_port(), folder / "server.log"
    with started(python_with("openenv"), LIBRARIES / name, port, log=log) as process:
        wait_for_health(process, url := f"http://127.0.0.1:{port}", log)
        yield url


@pytest.fixture(scope="module")
def real_url(tmp_path_factory):
    with real_server("echo_server.py", tmp_path_factory.mktemp("openenv")) as url:
        yield url


@pytest.fixture(params=["scripted", pytest.param("real", marks=pytest.mark.ready_made)])
def url(request):
    is_real = request.param == "real"
    with (
        contextlib.nullcontext(request.getfixturevalue("real_url"))
        if is_real
        else serving(scripted_echo()) as url
    ):
        yield url


async def test_episodes_wait_for_a_full_server_and_sum_their_rewards(url, tiny_folder, tmp_path):
    with answering(
        tiny_folder, lambda message: 'So {"text": "abc"}' if "Say" in message else "bare"
    ) as model:
        groups = await processed(OpenEnv, model, tmp_path / "d.jsonl", url=url, group_size=4)
    assert [(group["scores"], group["errors"]) for group in groups] == [([7] * 4, [])] * 2


async def test_an_invalid_action_is_the_models_mistake(url):
    env = (await runner_for(OpenEnv, url=url, invalid_action_reward=-0.5, max_turns=2)).env
    episode = await env.rollout(5, policy := ScriptedPolicy(['{"text": 3}', "ab"]))
    assert (episode.reward, episode.metrics) == (1.5, {"turns": 2, "invalid_actions": 1, "done": False})
    system, first, _, second = (message["content"] for message in policy.prompts[1])
    assert '"text"' in system and "metadata" not in system
    assert first == "Say something about 5."
    assert second.endswith("text: Input should be a valid string")


@pytest.mark.parametrize(
    ("reply", "code"), [("crash", "EXECUTION_ERROR"), ("bad observation", "VALIDATION_ERROR")]
)
async def test_a_servers_failure_is_an_error(url, tiny_folder, reply, code):
    with answering(tiny_folder, lambda message: reply) as model:
        group = await group_from(await runner_for(OpenEnv, model, url=url, group_size=2), 0)
    assert group.scores == []
    assert [error.split(": ")[:2] for error in group.errors] == [["OpenEnvError", code]] * 2


async def test_another_kind_of_server_is_reported():
    with serving(FastAPI()) as url, pytest.raises(DistaffError, match="no OpenEnv server answers"):
        await runner_for(OpenEnv, url=url)


@pytest.mark.ready_made
async def test_a_server_of_mcp_tools(tmp_path):
    with real_server("tool_server.py", tmp_path) as url:
        env = (await runner_for(OpenEnv, url=url)).env
        policy = ScriptedPolicy(["Hm.", '{"tool_name": "double", "arguments": {"number": 21}}'])
        episode = await env.rollout(0, policy)
    assert (episode.reward, episode.metrics["invalid_actions"]) == (1, 1)
    assert "Double a number." in policy.prompts[0][0]["content"]
    assert "Double 21." in policy.prompts[0][1]["content"]


@pytest.mark.ready_made
def test_the_doctor_samples_a_mix_and_it_trains_and_resumes(real_url, tiny_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "q{n}"}}\n' for n in range(30)))
    (tmp_path / "mine.py").write_text("def size(completions, **_): return [len(c) for c in completions]")
    curriculum = {"curriculum": True, "level_up_reward": 0, "level_up_groups": 1, "max_level": 9}
    envs = [
        {"type": "openenv", "url": real_url},
        {"type": "dataset", "data": "rows.jsonl", "reward": "mine.py:size"},
        {"type": "reasoning_gym", "task": "chain_sum", "system_prompt": "", **curriculum},
        {"type": "textarena", "task": "TicTacToe-v0"},
    ]
    envs = [env | {"group_size": 4, "max_tokens": 8, "eval_tasks": 2} for env in envs]
    config = write_config(tmp_path, tiny_folder, envs, groups_per_step=4)
    output = " ".join(distaff(sys.executable, "doctor", config, cwd=tmp_path, status=1).split())
    assert len(re.findall(r"None of \d+ is among", output)) == 4  # a random model has other faults
    levels = []
    for steps in (1, 2):
        distaff(sys.executable, "run", config, f"--set=trainer.steps={steps}", cwd=tmp_path)
        assert_trained(tmp_path / "runs/run", steps, *(env["type"] for env in envs))
        state = json.loads((tmp_path / "runs/run/reasoning_gym.state").read_text())
        levels.append(state["generators"]["chain_sum"]["level"])
    assert 0 < levels[0] < levels[1]
