"""What earlier releases stored still opens. A sample is named for the format of its store or its groups."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from distaff.launcher.origin import read_origin
from distaff.launcher.sft import DATA
from environments.ready_made.curriculum import Curriculum
from envlib import DistaffError, ScoredDataGroup
from envlib.config.loading import load_config
from envlib.storage.dumps import read_dump
from envlib.storage.held_out import read_header
from envlib.storage.history import History
from envlib.storage.journal import open_journal
from envlib.storage.run_dir import checkpoint_path, read_metrics
from envlib.types.serialization import SerializedGroup, read_metadata
from server.rollouts import store
from server.rollouts.ledger import Ledger
from tests.support import DISTAFF, ROOT, TOY, finished
from trainer.checkpoint.integrity import latest_intact_checkpoint, read_state
from trainer.distributed.world import World
from trainer.workers import build_learner


def unpack(number, folder, monkeypatch, kind="store"):
    with tarfile.open(ROOT / f"tests/samples/{kind}-{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)


@pytest.fixture(params=range(1, store.FORMAT + 1))
def sample(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path, monkeypatch)
    return request.param


def read_journal(name):
    settings = json.loads(Path(f"{name}.settings").read_text())["settings"]
    with open_journal(Path(name), settings) as journal:
        assert journal.path == Path(name)
        return list(journal.entries())


@pytest.mark.parametrize(("name", "format"), [("full", 1), ("lora", 2), ("8bit", 3)])
def test_the_first_checkpoint_and_the_stored_batch_give_the_second(sample, name, format):
    run, config = Path(name), load_config(f"{name}/config.yaml")
    with closing(sqlite3.connect(run / "rollouts.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (sample,)
    ledger, first, second = Ledger(run / "rollouts.db"), checkpoint_path(run, 1), checkpoint_path(run, 2)
    assert (latest_intact_checkpoint(run), read_state(second)["format"], ledger.counts()[0]["trained"]) == (
        second,
        format,
        4,
    )
    learner = build_learner(config, World(torch.device("cpu")), first)
    metrics = learner.step([SerializedGroup.read(body).group() for body in ledger.lease(2)[1]], 1)
    assert metrics["train/grad_norm"] == pytest.approx(read_metrics(run)[2]["train/grad_norm"], rel=1e-3)
    expected = build_learner(config, World(torch.device("cpu")), second).model.state_dict()
    torch.testing.assert_close(learner.model.state_dict(), expected, atol=1e-3, rtol=0)


def test_a_stored_groups_metadata_alone_equals_that_of_the_whole_group(sample):
    bodies = Ledger(Path("full/rollouts.db")).lease(2)[1]
    expected = [SerializedGroup.read(body).metadata for body in bodies]
    assert list(map(read_metadata, bodies)) == expected
    assert [len(metadata.messages) for metadata in expected] == [4, 4]


def test_dumps_and_predictions_are_read_whole(sample):
    for name, format in [("plain", 1), ("routed", 2)]:
        groups = [ScoredDataGroup.model_validate(line) for line in read_journal(f"{name}.jsonl")]
        assert [(group.format, len(group.tokens), group.check()) for group in groups] == [
            (format, 4, None)
        ] * 2
        assert sorted(line["place"] for line in read_journal(f"{name}-predictions.jsonl")) == [0, 1]


def test_a_run_of_the_first_release_goes_on_past_a_damaged_checkpoint(tmp_path, monkeypatch):
    unpack(1, tmp_path, monkeypatch)
    shutil.copy(TOY, ".")
    weights = checkpoint_path(Path("full"), 2) / "model.safetensors"
    before = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.write_bytes(b"torn")
    status, output = finished(DISTAFF, "run", "toy.yaml", "--run-dir", "full", "--set", "trainer.steps=3")
    assert (status, "step_000002 is damaged" in output) == (0, True), output
    torch.testing.assert_close(load_file(weights), before, atol=1e-3, rtol=0)
    assert [line["step"] for line in read_metrics(Path("full"))] == [0, 1, 2, 3]
    assert Ledger(Path("full/rollouts.db")).counts()[0]["trained"] == 6


def test_groups_with_turn_rewards_players_and_parts_give_the_same_step(tmp_path, monkeypatch):
    unpack(5, tmp_path, monkeypatch, "credit")
    run, config = Path("rl"), load_config("rl/config.yaml", ["model=rl/start"])
    groups = [SerializedGroup.read(body).group() for body in Ledger(run / "rollouts.db").lease(2)[1]]
    assert sorted(group.format for group in groups) == [4, 5, 5, 5]
    metrics = build_learner(config, World(torch.device("cpu")), checkpoint_path(run, 1)).step(groups, 1)
    assert metrics["train/grad_norm"] == pytest.approx(read_metrics(run)[2]["train/grad_norm"], rel=1e-3)


def test_supervised_rows_an_origin_held_out_episodes_and_a_curriculum_are_read(tmp_path, monkeypatch):
    unpack(5, tmp_path, monkeypatch, "credit")
    assert [len(group.tokens) for _, _, group in read_dump(Path("sft/sft.jsonl"))] == [1] * 6
    assert (read_origin(Path("rl")).step, DATA in History.read(Path("sft")).parts) == (2, True)
    header = read_header(Path("rl/held_out/step_000002/players.jsonl"))
    assert (header.env, header.step, header.episodes) == ("players", 2, 2)
    curriculum = Curriculum({"sums": range(3)}, 2, 0.5, Path("curriculum.state"))
    curriculum.observe("sums", 1, 3, 0.0)  # with the saved reward of 1, this completes the level
    assert curriculum.level("sums") == 2


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("full/config.yaml", lambda: load_config("full/config.yaml")),
        ("full/metrics.jsonl", lambda: read_metrics(Path("full"))),
        ("full/checkpoints/step_000002/trainer_state.json", lambda: latest_intact_checkpoint(Path("full"))),
        ("plain.jsonl", lambda: read_journal("plain.jsonl")),
    ],
)
def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch, name, read):
    unpack(store.FORMAT, tmp_path, monkeypatch)
    text = Path(name).read_text()
    for mark in ('"format": ', '"format":', "format: "):
        text = text.replace(f"{mark}1", f"{mark}99")
    Path(name).write_text(text)
    with pytest.raises(DistaffError, match=f"{name.removesuffix('/trainer_state.json')} has format 99"):
        read()
