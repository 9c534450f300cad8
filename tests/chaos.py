"""SIGKILL and SIGSTOP at random moments, through real runs of a tiny model, and then an audit of each run.

`make chaos` runs this file. The seed fixes who is hit, with which signal, at which step and after what delay.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import psutil
import torch
import yaml
from safetensors.torch import load_file

from envlib.config.loading import load_config
from envlib.storage.run_dir import list_checkpoints
from envlib.types.serialization import SerializedGroup
from tests.support import DISTAFF, TOY, json_lines, save_tiny, wait_until
from trainer.distributed.world import World
from trainer.model.lora import adapter_parameters
from trainer.workers import build_learner

CHILDREN = ("api", "env", "infer", "train")
SIGNALS = ("SIGKILL", "SIGSTOP")
FAULTS = [*itertools.product([*CHILDREN, "launcher"], SIGNALS)]
SETUPS = {
    "on-policy": {},
    "stale": {"max_staleness": 2},
    "two-ranks": {"trainer": {"ranks": 2}},
    "lora": {"trainer": {"lora_rank": 4}},
    "two-servers": {"inference": {"servers": 2}, "max_staleness": 1},
}
STALL_SECONDS = 5
ROUNDING = 1e-5


def write_config(folder, model, steps, setup="on-policy"):
    """Replies of over 32 tokens are streamed, so that a server's death cuts them in the middle."""
    toy = {"type": str(TOY), "group_size": 4, "eval_tasks": 4}
    values = {
        "model": model,
        "max_restarts": 1000,
        "stall_timeout": STALL_SECONDS,
        "env": [toy | {"weight": 3}, toy | {"name": "long", "max_tokens": 40}] if steps > 50 else toy,
        "trainer": {
            "steps": steps,
            "groups_per_step": 2,
            "learning_rate": 2e-4,
            "lr_decay": "cosine",
            "checkpoint_every": 3,
            "eval_every": 4,
            "device": "cpu",
        },
        "inference": {"device": "cpu"},
    }
    for key, value in SETUPS[setup].items():
        values[key] = values[key] | value if isinstance(value, dict) else value
    (folder / "chaos.yaml").write_text(yaml.safe_dump(values))
    return folder / "chaos.yaml"


class Run:
    def __init__(self, config, run_dir):
        self._command, self.dir = [DISTAFF, "run", config, "--run-dir", run_dir], run_dir
        self._output, self._hit = run_dir.with_suffix(".log"), set()
        self._start()

    def _start(self):
        with self._output.open("ab") as output:
            self.launcher = psutil.Popen(self._command, stdout=output, stderr=subprocess.STDOUT)

    def reached(self, step):
        assert self.launcher.poll() is None, f"the run ended early:\n{self._output.read_text()[-3000:]}"
        return len(json_lines(self.dir / "metrics.jsonl")) > step

    def hit(self, victim, signal, rng):
        """A stopped child is never continued. A stopped launcher is, as nothing supervises it."""
        if victim != "launcher":
            wait_until(lambda: self._hit_child(victim, signal, rng))
        elif signal == "SIGSTOP":
            self._suspend_everything()
        else:
            children = self.launcher.children()
            self.launcher.kill()
            self.launcher.wait()
            wait_until(lambda: not any(map(_role, children)), 30)
            self._start()

    def finish(self):
        assert self.launcher.wait(900) == 0, self._output.read_text()[-3000:]
        assert not any(map(_role, self._hit)), "a stopped process has outlived the run"

    def close(self):
        for process in [self.launcher, *self._hit]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _hit_child(self, role, signal, rng):
        self.reached(-1)
        if fresh := [c for c in self.launcher.children() if _role(c) == role and c not in self._hit]:
            with contextlib.suppress(psutil.NoSuchProcess):
                child = rng.choice(fresh)
                child.suspend() if signal == "SIGSTOP" else child.kill()
                self._hit.add(child)
                return True

    def _suspend_everything(self):
        """As a laptop or a job scheduler does, and for longer than `stall_timeout`."""
        self.launcher.suspend()
        children = [child for child in self.launcher.children() if child not in self._hit]
        for child in children:
            child.suspend()
        time.sleep(STALL_SECONDS + 1)
        for process in [self.launcher, *children]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def _role(process):
    """`None` once it is dead."""
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):
        words = process.cmdline() if process.is_running() else []
        return words[words.index("distaff.launcher.entrypoints") + 1]


def run_with_faults(config, run_dir, faults, seed):
    """A quarter of the faults come while the run is still getting up from the one before."""
    rng, steps = random.Random(seed), load_config(str(config)).trainer.steps
    schedule = sorted(rng.choices(range(steps * 2 // 3), k=len(faults)))
    with contextlib.closing(Run(config, run_dir)) as run:
        for (victim, signal), step in zip(rng.sample(faults, len(faults)), schedule, strict=True):
            if rng.random() < 0.75:
                wait_until(lambda step=step: run.reached(step))
            time.sleep(rng.uniform(0, 0.3))
            run.hit(victim, signal, rng)
        run.finish()


def audit(config, run_dir):
    """The weights must be those that each trained group gives, taken once. Returns counts and figures."""
    settings = load_config(str(config))
    steps = settings.trainer.steps
    with contextlib.closing(sqlite3.connect(run_dir / "rollouts.db")) as store:
        store.row_factory = sqlite3.Row
        tasks = store.execute("SELECT * FROM tasks LEFT JOIN groups ON task = id ORDER BY id").fetchall()
        issued = dict(map(tuple, store.execute("SELECT name, next_ticket FROM envs")))
        totals = Counter(dict(map(tuple, store.execute("SELECT state, sum(count) FROM totals GROUP BY 1"))))
    states = Counter(task["state"] for task in tasks)
    assert +totals == states and states.keys() <= {"trained", "dropped"}, (totals, states)
    assert all(task["reason"] == "no_signal" for task in tasks if task["state"] == "dropped")
    for env, count in issued.items():
        own = [task for task in tasks if task["env"] == env]
        assert [int(task["key"]) for task in own] == list(range(count)), f"{env} skipped a task"
        assert not any(json.loads(task["outcome"])["errors"] for task in own)
        _check_acknowledged((run_dir / f"logs/env-{env}.log").read_text(), own)

    lines = json_lines(run_dir / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(steps + 1))
    due = {*range(0, steps, settings.trainer.eval_every), steps}
    assert {line["step"] for line in lines if all(f"eval/{env}/reward" in line for env in issued)} == due

    learner = build_learner(settings, World(torch.device("cpu")), None)
    for step in range(1, steps + 1):
        batch = [task for task in tasks if task["step"] == step and task["state"] == "trained"]
        assert len(batch) == settings.trainer.groups_per_step
        learner.step([SerializedGroup.read(task["body"]).group() for task in batch], step - 1)
    weights = adapter_parameters(learner.model) or learner.model.state_dict()
    apart = distance(final_weights(run_dir), weights)
    assert apart < ROUNDING, apart
    return dict(states) | {"from_replay": apart}


def _check_acknowledged(log, tasks):
    """An environment logs a group once the API has acknowledged it."""
    told = re.findall(r"task (\d+): rewards \[(.*)\]", log)
    assert len(told) > len(tasks) / 2
    stored = {task["key"]: json.loads(task["outcome"])["rewards"] for task in tasks}
    assert {key for key, _ in told} <= stored.keys()
    for key, rewards in told:
        assert rewards == " ".join(f"{reward:.2f}" for reward in stored[key]), f"task {key} has changed"


def final_weights(run_dir):
    (path,) = list_checkpoints(run_dir)[-1].glob("*.safetensors")
    return load_file(path)


def distance(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


def against_an_unbroken_run(config, run_dir):
    """How far the final weights are from that run's, and how far those have moved in all."""
    run_with_faults(config, whole := run_dir.with_name("unbroken"), faults=[], seed=0)
    start = load_file(Path(load_config(str(config)).model) / "model.safetensors")
    return distance(final_weights(run_dir), final_weights(whole)), distance(final_weights(whole), start)


def trial(root, setup, seed, count):
    """One run and its audit. Returns whether it passed."""
    (folder := root / f"{setup}-{seed}").mkdir()
    config, began = write_config(folder, str(root / "tiny"), 30 + 2 * count, setup), time.monotonic()
    try:
        faults = list(itertools.islice(itertools.cycle(FAULTS), count))
        run_with_faults(config, folder / "run", faults, f"{setup}/{seed}")
        result = {"seconds": round(time.monotonic() - began)} | audit(config, folder / "run")
        result["stalls"] = (folder / "run.log").read_text().count("(stall_timeout)")
        if setup == "on-policy":
            result["from_unbroken"], result["moved"] = against_an_unbroken_run(config, folder / "run")
            assert result["from_unbroken"] < ROUNDING, result
    except Exception:
        print(f"FAILED {setup}, seed {seed}:\n{traceback.format_exc()}", flush=True)
        return False
    print(f"passed {setup}, seed {seed}, {count} faults: {json.dumps(result)}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="each setup runs once for each seed")
    parser.add_argument("--faults", "--kills", type=int, default=20, help="in each run")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    args, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="distaff-chaos-"))
    print(f"The runs are in {root}", flush=True)
    save_tiny(root / "tiny")
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        runs = itertools.product(args.seed, args.setups)
        jobs = [pool.submit(trial, root, setup, seed, args.faults) for seed, setup in runs]
        passed = sum(job.result() for job in jobs)
    print(f"{passed} of {len(jobs)} runs passed, with {passed * args.faults} faults")
    sys.exit(passed < len(jobs))


if __name__ == "__main__":
    main()
