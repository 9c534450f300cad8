"""Whole runs of `distaff run`."""

import contextlib
import json
import sqlite3
from statistics import fmean

import httpx
import psutil
import pytest
import torch
import yaml

from tests.manual import blocks, commands
from tests.servers import VLLM, WIDE, proxy, skip_without_routes
from tests.support import DISTAFF, ROOT, TOY, finished, free_port, json_lines, save_tiny, started, wait_until


@pytest.fixture
def command(backend, tmp_path):
    def command(kind="llama", model=None, inference=None, trainer=None, **settings):
        values = {
            "model": model or save_tiny(tmp_path / "model", kind, **WIDE),
            "env": {"type": str(TOY)},
            "trainer": {"steps": 2, "groups_per_step": 2, "learning_rate": 0.003} | (trainer or {}),
            "inference": (VLLM if backend == "vllm" else {}) | (inference or {}),
        }
        (tmp_path / "toy.yaml").write_text(yaml.safe_dump(values | settings))
        return DISTAFF, "run", tmp_path / "toy.yaml", "--run-dir", tmp_path

    return command


def steps(run_dir):
    return json_lines(run_dir / "metrics.jsonl")[1:]


def assert_trained_in_agreement(run_dir, status, output, count, limit=1e-4):
    assert status == 0, output
    assert [line["step"] for line in steps(run_dir)] == list(range(1, count + 1))
    assert all(line["train/logprob_gap"] < limit and line["train/grad_norm"] > 0 for line in steps(run_dir))


@contextlib.contextmanager
def launched(command, run_dir):
    with started(*command) as launcher:
        wait_until(lambda: steps(run_dir) or launcher.poll() is not None, 500)
        assert launcher.poll() is None, launcher.stdout.read()
        yield launcher


def test_two_steps_on_a_mixture_of_experts_with_replay(backend, command, tmp_path):
    skip_without_routes(backend)
    trainer = {"routing_replay": True, "gradient_checkpointing": True}
    assert_trained_in_agreement(
        tmp_path, *finished(*command("granitemoe", None, {"colocate": True}, trainer)), 2
    )
    assert [line["train/replayed_share"] for line in steps(tmp_path)] == [1, 1]


def test_lora_learns_and_a_server_that_is_marked_as_failed_is_restarted(command, tmp_path):
    port, trainer = free_port(), {"steps": 20, "lora_rank": 8, "learning_rate": 0.004}
    settings = {"env": {"type": str(TOY), "ensure_scores_are_not_same": False}}
    inference = {"port": port, "colocate": True}
    with launched(command("llama", None, inference, trainer, **settings), tmp_path) as launcher:
        with contextlib.suppress(httpx.TransportError):
            while True:  # a weight update may overwrite the version before the launcher sees it
                httpx.post(f"http://127.0.0.1:{port}/update_weight_version", json={"new_version": "failed"})
        output = launcher.communicate(timeout=500)[0]
    assert (launcher.returncode, "failed a weight update" in output) == (0, True), output
    after_a_step = (tmp_path / "logs/train.log").read_text().partition("step 1: reward")[2]
    assert "the trainer pauses while an inference server starts" in after_a_step
    lines = steps(tmp_path)
    assert len(lines) == 20
    assert fmean(line["train/reward"] for line in lines[-3:]) > lines[0]["train/reward"] + 0.2
    assert all(line["train/logprob_gap"] < 1e-4 for line in lines)
    assert (tmp_path / "checkpoints/step_000020/adapter_model.safetensors").exists()


def test_a_vllm_whose_engine_is_frozen_is_restarted(backend, command, tmp_path):
    if backend != "vllm":
        pytest.skip("only vLLM has its engine in a process of its own")
    trainer = {"steps": 30, "learning_rate": 1e-5}
    with launched(command("llama", None, None, trainer, stall_timeout=30), tmp_path) as launcher:
        processes = psutil.Process(launcher.pid).children(recursive=True)
        (engine,) = [process for process in processes if "EngineCore" in " ".join(process.cmdline())]
        engine.suspend()
        output = launcher.communicate(timeout=500)[0]
    assert_trained_in_agreement(tmp_path, launcher.returncode, output, 30)
    assert output.count("the inference server made no progress") == 1
    assert "run_busy_loop" in (tmp_path / "logs/infer.log").read_text()


def test_killing_one_of_two_servers_loses_no_task(command, tmp_path):
    env = {
        "type": str(TOY),
        "max_tokens": 60,
        "group_size": 3,
        "eval_tasks": 2,
        "ensure_scores_are_not_same": False,
    }
    trainer = {"steps": 12, "groups_per_step": 3, "learning_rate": 1e-4}
    with launched(
        command("llama", None, {"servers": 2}, trainer, env=env, max_staleness=1), tmp_path
    ) as launcher:
        wait_until(lambda: (tmp_path / "logs/train.log").read_text().count("has passed its checks") == 2)
        victim = next(
            child
            for child in psutil.Process(launcher.pid).children()
            if child.cmdline()[-2:] == ["infer", "1"]
        )
        assert len(steps(tmp_path)) < 10
        for process in [*victim.children(recursive=True), victim]:
            process.kill()
        output = launcher.communicate(timeout=500)[0]
    assert (launcher.returncode, "Restarting " in output) == (0, True), output
    assert 1 in [line["inference/servers"] for line in steps(tmp_path)]
    assert not [key for line in steps(tmp_path) for key in line if key.startswith(("errors/", "dropped/"))]
    tasks = (
        sqlite3.connect(tmp_path / "rollouts.db")
        .execute("SELECT key, state FROM tasks ORDER BY id")
        .fetchall()
    )
    assert tasks == [(str(ticket), "trained") for ticket in range(36)]


CHECKSUM = """
from environments.memagent import MemAgent
from envlib import Episode

class Checksum(MemAgent):
    async def grade(self, task, output):
        return Episode(reward=sum(map(ord, output)) % 97 / 97, metrics={"f1": 0.0})
"""


def test_the_manuals_command_for_the_memagent_recipe_trains_on_two_ranks(backend, tmp_path):
    """With a tiny model, which answers no question, and so with a reward that any text varies."""
    (tmp_path / "checksum.py").write_text(CHECKSUM)
    paragraphs = [[f"Title {number}", [f"Sentence {number} is about a fox. " * 9]] for number in range(30)]
    rows = [{"question": f"Which is {n}?", "answer": "fox", "context": paragraphs} for n in range(3)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model = save_tiny(tmp_path / "model", "qwen3", max_position_embeddings=8192, **WIDE)
    changes = {"model": model, "env.type": "checksum.py", "env.data": "rows.json", "env.memory_tokens": 40}
    changes |= {"env.group_size": 3, "trainer.learning_rate": 1e-4}
    server = VLLM if backend == "vllm" else {"backend": backend, "memory_share": "null"}
    changes |= {f"inference.{key}": value for key, value in server.items()}
    [words] = commands(blocks(ROOT / "docs/memagent.md")[0][1])
    settings = [f"--set={key}={value}" for key, value in changes.items()]
    result = finished(DISTAFF, *words[1:], *settings, "--run-dir", "run", cwd=tmp_path)
    assert_trained_in_agreement(tmp_path / "run", *result, 2)
    first, second = steps(tmp_path / "run")
    assert (first["train/memagent/cut"], (tmp_path / "run/logs/train-1.log").exists()) == (1, True)
    # The update moved the log-probabilities by far more than the mismatch, so a stale server would show.
    assert first["train/kl"] < 1e-8 < 1e-5 < second["train/kl"]


async def skip_the_load(path, body, forward):
    return {"results": [None]} if path == "/collective_rpc" else None


def ignoring_the_adapter(base):
    async def meddle(path, body, forward):
        if path == "/v1/completions" and not body.get("echo"):
            return await forward(body | {"model": base})

    return meddle


@pytest.mark.parametrize(
    ("trainer", "diagnosis", "kept"),
    [
        ({}, "at version 1 it holds other weights than the trainer after the weight update", ["step_000001"]),
        (
            {"lora_rank": 4},
            "an inference server holds other weights than the trainer: at step 2, train/logprob_gap",
            [],
        ),
    ],
    ids=["the probe sees it", "only the mismatch check does"],
)
def test_a_weight_update_that_is_skipped_on_purpose_stops_the_run(
    command, dense, tmp_path, trainer, diagnosis, kept
):
    with proxy(dense.url, ignoring_the_adapter(dense.folder) if trainer else skip_the_load) as url:
        status, output = finished(*command(model=dense.folder, inference={"urls": [url]}, trainer=trainer))
    assert (status, diagnosis in output, "Traceback" in output) == (1, True, False), output
    assert [path.name for path in tmp_path.glob("checkpoints/step_*")] == kept


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpus", "inference"),
    [
        (1, {"colocate": True}),
        (2, {"colocate": True, "tensor_parallel": 2}),
        (2, {"transfer": "nccl", "gpus": [1]}),
        (3, {"transfer": "nccl", "gpus": [1, 2], "tensor_parallel": 2}),
    ],
)
def test_vllm_on_gpus(backend, command, tmp_path, gpus, inference):
    if backend != "vllm" or torch.cuda.device_count() < gpus:
        pytest.skip(f"needs vLLM and {gpus} GPUs")
    if "transfer" in inference:
        pytest.importorskip("vllm", reason="needs the [nccl] extra")
    run = command("llama", None, inference | {"dtype": "bfloat16"}, {"steps": 4})
    assert_trained_in_agreement(tmp_path, *finished(*run), 4, limit=0.1)
