"""Writes SFT, and RL from it with each kind of credit: `python -m tests.samples.make_credit OUT`.

Never write an old one again: it stands for what users have on disk.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml

from environments.ready_made.curriculum import Curriculum
from tests.samples.make import MICRO, TRAINER, must, stored
from tests.support import DISTAFF, save_tiny

ENV = Path(__file__).with_name("credit_env.py")


def write_all():
    shutil.copy(ENV, ".")
    envs = [{"type": ENV.stem, "name": kind, "credit": kind} for kind in ("turns", "players", "parts")]
    values = {"model": save_tiny(Path("model"), **MICRO), "env": envs, "inference": {"device": "cpu"}}
    Path("credit.yaml").write_text(yaml.safe_dump(values | {"trainer": TRAINER | {"groups_per_step": 3}}))
    chats = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(6)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    must(DISTAFF, "sft", "credit.yaml", "--data", "rows.jsonl", "--run-dir", "sft")
    must(DISTAFF, "run", "credit.yaml", "--from", "sft", "--run-dir", "rl")
    curriculum = Curriculum({"sums": range(3)}, 2, 0.5, Path("curriculum.state"))
    for ticket, level in enumerate([0, 0, 1]):
        curriculum.observe("sums", level, ticket, 1.0)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_all()
        archive.add(".", filter=lambda entry: None if entry.name.endswith(ENV.name) else stored(entry))
