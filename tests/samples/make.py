"""Writes a sample of everything that Distaff stores, by its own commands: `python -m tests.samples.make OUT`.

Add one when a format changes. Never write an old one again: it stands for what users have on disk.
"""

import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import yaml

from tests.support import DISTAFF, TOY, embedded, finished, save_tiny

MICRO = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
MICRO |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
TRAINER = {"steps": 2, "groups_per_step": 2, "checkpoint_every": 1, "learning_rate": 0.01, "device": "cpu"}
RUNS = {"full": "trainer.lora_rank=0", "lora": "trainer.lora_rank=1", "8bit": "trainer.optimizer=adamw_8bit"}


def must(*command):
    status, output = finished(*command)
    assert status == 0, output


def write_all():
    shutil.copy(TOY, ".")
    env = {"type": TOY.stem, "group_size": 4, "eval_tasks": 2}
    values = {"model": save_tiny(Path("model"), **MICRO), "env": env, "inference": {"device": "cpu"}}
    Path("toy.yaml").write_text(yaml.safe_dump(values | {"trainer": TRAINER}))
    for name, setting in RUNS.items():
        must(DISTAFF, "run", "toy.yaml", "--run-dir", name, "--set", setting)
        with closing(sqlite3.connect(f"{name}/rollouts.db")) as store:
            store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for name, model, routes in [
        ("plain", "model", False),
        ("routed", save_tiny("moe", "mixtral", **MICRO), True),
    ]:
        with embedded(model, routes) as url:
            flags = ["--config", "toy.yaml", "--openai.base_url", url, "--env.total_steps", "2"]
            must(
                sys.executable, TOY.name, "process", *flags, "--env.data_path_to_save_groups", f"{name}.jsonl"
            )
            must(sys.executable, TOY.name, "evaluate", *flags, "--predictions", f"{name}-predictions.jsonl")
    for path in Path().glob("*.settings"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def stored(entry):
    unwanted = {"logs", "weights", "moe", "__pycache__", TOY.name} & set(Path(entry.name).parts)
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if unwanted or entry.name.endswith((".html", ".lock")) else entry


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_all()
        archive.add(".", filter=stored)
