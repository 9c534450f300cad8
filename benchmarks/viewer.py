"""Time how soon the viewer opens a generated run of 100,000 episodes, and how quickly it responds."""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from common import MODEL
from common.groups import build_group
from common.processes import DISTAFF

from envlib import ScoredDataGroup
from envlib.storage.run_dir import METRICS, STORE
from envlib.types.protocol import EnvInfo, TrainerInfo
from envlib.types.serialization import SerializedGroup
from server.rollouts.ledger import Ledger

GROUP_SIZE, GROUPS_PER_STEP, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 10, 400, 200
TOKEN_IDS = range(1000, 10_000)
REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "curves and counts": ("summary", {}),
    "the curves of 500 steps": ("summary", {"first_step": 500, "last_step": 999}),
    "a page of groups": ("groups", {}),
    "filtered and sorted": ("groups", {"first_step": 100, "least": 0.5, "order": "best"}),
    "a search of all text": ("groups", {"text": "not in there"}),
    "a group": ("groups/777", {}),
    "an episode's tokens": ("groups/777/3", {}),
}


def write_run(folder: Path, steps: int) -> None:
    rng, ledger = random.Random(0), Ledger(folder / STORE)
    ledger.register_env(EnvInfo(name="generated"))
    sizes = {"groups_per_step": GROUPS_PER_STEP, "max_tasks_per_step": GROUPS_PER_STEP, "max_staleness": 0}
    ledger.register_trainer(TrainerInfo(model=MODEL, vocab_size=10_000, step=0, steps=steps, **sizes))
    with (folder / METRICS).open("w") as metrics:
        for step in range(1, steps + 1):
            ledger.publish(step - 1, evaluate=False)
            ledger.admit()
            for ticket in ledger.tickets("generated"):
                ledger.add(SerializedGroup.of(random_group(rng, ticket, step - 1)))
            ledger.lease(step)
            ledger.commit(step)
            line = {"format": 1, "step": step, "train/generated/reward": rng.random()}
            print(json.dumps(line | {f"train/other_{n}": rng.random() for n in range(25)}), file=metrics)


def random_group(rng: random.Random, ticket: int, version: int) -> ScoredDataGroup:
    prompt = rng.choices(TOKEN_IDS, k=PROMPT_TOKENS)
    samples = [(prompt, rng.choices(TOKEN_IDS, k=COMPLETION_TOKENS)) for _ in range(GROUP_SIZE)]

    def message(role: str, ids: list[int]) -> dict[str, str]:
        return {"role": role, "content": " ".join(map(str, ids))}

    messages = [[message("user", prompt), message("assistant", completion)] for _, completion in samples]
    scores = [rng.random() for _ in samples]
    return build_group(samples, scores, version, env="generated", key=str(ticket), messages=messages)


def time_viewer(folder: Path) -> None:
    command = [DISTAFF, "view", str(folder), "--no-browser"]
    began, viewer = time.monotonic(), psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        (url,) = re.findall(r"http://[\d.:]+", viewer.stdout.readline())
        with httpx.Client(base_url=f"{url}/api", trust_env=False, timeout=120) as http:
            http.get("groups").raise_for_status()
            print(f"the first groups after {time.monotonic() - began:.1f} s")
            while (summary := http.get("summary").json())["reading"]:
                time.sleep(0.5)
            episodes = sum(total["episodes"] for total in summary["totals"])
            print(f"all {episodes:,} episodes after {time.monotonic() - began:.1f} s")
            for name, (path, params) in REQUESTS.items():
                responses = [http.get(path, params=params).raise_for_status() for _ in range(9)]
                seconds = median(response.elapsed.total_seconds() for response in responses)
                print(f"{name}: {seconds * 1e3:.0f} ms")
        print(f"{viewer.memory_info().rss / 2**20:.0f} MiB")
    finally:
        viewer.kill()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch), 100_000 // GROUP_SIZE // GROUPS_PER_STEP)
        time_viewer(Path(scratch))
