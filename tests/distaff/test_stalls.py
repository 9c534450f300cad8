"""Processes that are alive but stuck, and tasks that kill the environment's process."""

import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import psutil
import pytest

from distaff.launcher.servers import with_ports
from distaff.launcher.stalls import StallMonitor
from distaff.launcher.supervisor import Child, Supervisor, encode_startup_payload
from envlib.config.loading import load_config
from envlib.runtime.heartbeat import Sample, StatusFile
from tests.distaff.test_run import run
from tests.distaff.test_vllm import stand_in_python
from tests.support import ROOT, TOY, wait_until

MOVING, IDLE, STILL, FROZEN = "moving", "idle", "still", "frozen"


class Scene:
    """Children that exist only as status files, and a clock that the test turns."""

    def __init__(self, *names, stall_timeout=100, wait_timeout=600):
        self.now, self.aborted, self._files = 0.0, [], [tempfile.TemporaryFile() for _ in names]  # noqa: SIM115
        alive = SimpleNamespace(poll=lambda: None)
        self.children = [
            Child(name, alive, ROOT, 0, StatusFile(file.fileno()), started_at=0)
            for name, file in zip(names, self._files, strict=True)
        ]
        self.monitor = StallMonitor(self, stall_timeout, wait_timeout, lambda: self.now)

    def abort(self, unit, stalls):
        self.aborted.append(([child.name for child in unit], [child.name for child in stalls]))
        self.children = [child for child in self.children if child not in unit]

    def play(self, seconds, *states):
        states = dict(zip(self.children, states, strict=True))
        for second in range(seconds):
            self.now += 1
            for child, state in states.items():
                if state != FROZEN:
                    child.status.write_sample(Sample(int(self.now), state == IDLE, second * (state == STILL)))
            self.monitor.check([child for child in states if child.name.startswith("rank")])
        return self.aborted


@pytest.mark.parametrize(
    ("states", "at_fault"),
    [
        ((IDLE, IDLE), None),
        ((STILL, MOVING), None),  # it waits in a collective for a rank with more work
        ((STILL, STILL), ["rank 0", "rank 1"]),
        ((IDLE, STILL), ["rank 1"]),
        ((STILL, FROZEN), ["rank 1"]),
        ((FROZEN, MOVING), ["rank 0"]),
    ],
)
def test_the_ranks_are_judged_together_and_ended_together(states, at_fault):
    scene = Scene("rank 0", "rank 1", "api")
    scene.play(2, IDLE, IDLE, MOVING)
    assert scene.play(110, *states, MOVING) == ([(["rank 0", "rank 1"], at_fault)] if at_fault else [])


@pytest.mark.parametrize("state", [STILL, FROZEN])
def test_only_an_unbroken_stall_counts(state):
    scene = Scene("api", "server")
    for _ in range(3):
        assert not scene.play(95, MOVING, state)
        scene.play(1, MOVING, MOVING)
    assert scene.play(105, MOVING, state) == [(["server"], ["server"])]


def test_a_suspended_machine_is_not_a_stall():
    scene = Scene("api")
    scene.play(2, MOVING)
    scene.now += 86_400
    assert not scene.play(2, FROZEN)


def test_a_process_is_excused_only_for_giving_up_on_a_stuck_one():
    scene = Scene("rank 0", "api", stall_timeout=1800)
    trainer, api = scene.children
    api.status.mark_gave_up()
    scene.play(120, IDLE, FROZEN)
    assert not scene.monitor.excuses(trainer), "its error is of another kind"
    assert not scene.monitor.excuses(api), "it was the stuck one itself"
    trainer.status.mark_gave_up()
    assert scene.monitor.excuses(trainer)
    scene.play(601, IDLE, MOVING)
    assert not scene.monitor.excuses(trainer)


def test_a_vllm_whose_front_end_answers_while_its_engine_is_stuck_is_ended(tiny_folder, tmp_path):
    settings = ["inference.backend=vllm", f"inference.vllm_python={stand_in_python(tmp_path)}"]
    config = with_ports(load_config(None, [f"model={tiny_folder}", *settings]))
    (tmp_path / f"profiled-{config.inference_urls[0].rpartition(':')[2]}").touch()
    with Supervisor(tmp_path / "logs", encode_startup_payload(config, tmp_path)) as supervisor:
        server = supervisor.start("the server", "infer")
        wait_until(lambda: "/weight_info" in server.log.read_text())
        (vllm,), monitor = psutil.Process(server.process.pid).children(), StallMonitor(supervisor, 3, 600)
        for _ in range(16):
            monitor.check([])
            time.sleep(0.25)
        assert server.process.poll() is None
        (tmp_path / "stuck").touch()
        wait_until(lambda: monitor.check([]) or server.process.poll() is not None)
        assert not vllm.is_running() or vllm.status() == psutil.STATUS_ZOMBIE
    assert "made no progress for 3 s" in str(server.exit_error())
    assert "in stuck_engine" in server.log.read_text()


def test_a_stopped_child_does_not_outlive_a_killed_launcher(tmp_path):
    code = f"""
import os, pathlib, signal
from distaff.launcher.supervisor import Supervisor
with Supervisor(pathlib.Path({str(tmp_path)!r}), "{{}}") as supervisor:
    child = supervisor.start("the rollout API", "api").process.pid
    os.kill(child, signal.SIGSTOP)
    os.waitpid(child, os.WUNTRACED)
    print(child, flush=True)
    input()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, start_new_session=True, **pipes
    ) as launcher:
        child = psutil.Process(int(launcher.stdout.readline()))
        launcher.communicate(b"\n")
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 30)


# Python imports this in every process of the run. The second step of the trainer, and a forward pass of the
# server, each get stuck once, while the other threads of those processes go on.
STUCK_ONCE = """
import builtins, pathlib, threading

def stuck_kernel(name):
    if not (mark := pathlib.Path(__file__).with_name(name)).exists():
        mark.touch()
        threading.Event().wait()

def build(body, name, *bases, original=builtins.__build_class__, **options):
    cls = original(body, name, *bases, **options)
    if (body.__module__, name) == ("trainer.learner", "Learner"):
        step = cls.step
        cls.step = lambda *args, version: (version and stuck_kernel(name)) or step(*args, version)
    if (body.__module__, name) == ("server.inference.engine", "Engine"):
        forward = cls._forward
        cls._forward = lambda self: (self.version == "2" and stuck_kernel(name)) or forward(self)
    return cls

builtins.__build_class__ = build
"""


def test_a_stuck_step_and_a_stuck_forward_pass_are_restarted_with_their_stacks(config, monkeypatch):
    (hooks := config.parent / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(STUCK_ONCE)
    monkeypatch.setenv("PYTHONPATH", f"{hooks}:{ROOT}")
    status, output, lines = run(config, "stall_timeout=8", "max_restarts=9")
    assert (status, [line["step"] for line in lines]) == (0, [0, 1, 2, 3]), output
    assert not any(key.startswith("errors/") for line in lines for key in line)
    for name, log in [("the trainer", "train.log"), ("the inference server", "infer.log")]:
        assert f"{name} made no progress for 8 s (stall_timeout)" in output
        assert "in stuck_kernel" in (config.parent / "run/logs" / log).read_text()


DEADLY = """
import ctypes, os, random
from envlib import BaseEnv, Episode

class Deadly(BaseEnv):
    def tasks(self, split):
        return [{"id": f"{split}-{n}"} for n in range(4)]

    async def rollout(self, task, policy):
        await policy.chat(task["id"], max_tokens=2)
        if task["id"] == "train-1":
            ctypes.string_at(0)
        if task["id"] == "eval-2":
            os._exit(1)
        return Episode(reward=random.random())
"""


def test_tasks_that_kill_the_process_are_named_and_set_aside_without_using_up_the_restarts(config):
    config.with_name(TOY.name).write_text(DEADLY)
    status, output, lines = run(config, "max_restarts=2", "trainer.steps=5")
    assert (status, len(lines)) == (0, 6), output
    assert output.count("which is set aside") == 2
    assert "without training task 1 (id 'train-1')" in output
    assert "without held-out task 2 (id 'eval-2')" in output
    assert (lines[-1]["eval/deadly/tasks"], lines[-1]["eval/deadly/errors"]) == (3, 1)
    assert sum(line.get("errors/SetAside", 0) for line in lines) >= 3
    assert "in rollout" in (config.parent / "run/logs/env-deadly.log").read_text()
