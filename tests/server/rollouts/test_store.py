"""The store's file is complete by itself, and is accepted only with a checkpoint that it belongs to."""

import logging
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from envlib.types.protocol import Finish
from server.rollouts import store
from server.rollouts.api import RolloutApi
from server.rollouts.errors import Conflict
from server.rollouts.ledger import Ledger
from server.viewer.sources import RunSource
from tests.server.rollouts.test_api import begin
from tests.server.rollouts.test_ledger import answer, keys, opened, trainer
from tests.support import DISTAFF, free_port, group_of, serving, started


def rows(path):
    with closing(store.open_read_only(path)) as db:
        db.row_factory = None
        return list(db.iterdump())


def assert_complete_alone(run_dir):
    alone = shutil.copy(run_dir / "rollouts.db", run_dir / f"copy-{len(list(run_dir.iterdir()))}.db")
    assert rows(alone) == rows(run_dir / "rollouts.db")


@pytest.mark.parametrize(("stop", "viewed"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_a_stopped_api_leaves_a_complete_file(tmp_path, stop, viewed):
    port, group = free_port(), group_of([0, 1])
    with started(DISTAFF, "api", "--port", port, "--run-dir", tmp_path) as process:
        begin(f"http://127.0.0.1:{port}")[1].call("/v1/groups", group)
        with closing(store.open_read_only(tmp_path / "rollouts.db")) as viewer:
            if not viewed:
                viewer.close()
            process.send_signal(stop)
            process.wait(60)
            assert viewed or not (tmp_path / "rollouts.db-wal").exists()
            assert_complete_alone(tmp_path)
    assert RunSource(tmp_path).group(1) == group


def test_the_file_is_complete_at_each_checkpoint_and_at_the_end(tmp_path):
    with serving(RolloutApi(tmp_path, 0.05).app()) as url:
        client, env = begin(url)
        env.call("/v1/groups", group_of([0, 1]))
        client.lease(1)
        client.commit(1)
        assert_complete_alone(tmp_path)
        env.call("/v1/trainer/finish", Finish(reason="done"))
        assert_complete_alone(tmp_path)


def test_a_reader_that_keeps_the_file_incomplete_causes_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store, "BUSY_SECONDS", 0)
    ledger = opened(tmp_path / "rollouts.db")
    with (
        closing(sqlite3.connect(tmp_path / "rollouts.db")) as reader,
        caplog.at_level(logging.WARNING, "distaff"),
    ):
        reader.execute("BEGIN").execute("SELECT * FROM tasks").fetchall()
        answer(ledger)
        ledger.flush()
    assert "copy them together" in caplog.text
    ledger.flush()
    assert_complete_alone(tmp_path)


def test_a_store_opens_in_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    with closing(opened(tmp_path / "rollouts.db")) as ledger:
        answer(ledger)
    tmp_path.chmod(0o555)
    if os.access(tmp_path, os.W_OK):  # root may write anywhere
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    try:
        assert [entry.state for entry in RunSource(tmp_path).updates()] == ["queued"] * 2
        assert [path.name for path in tmp_path.iterdir()] == ["rollouts.db"]
    finally:
        tmp_path.chmod(0o755)


def train(ledger, *steps):
    """Lease these steps, and return the registration of a trainer that has a checkpoint of the last."""
    for step in steps:
        answer(ledger)
        assert keys(ledger.lease(step)) == [2 * step - 2, 2 * step - 1]
        places = ledger.data_cursors(step)
        ledger.publish(step, evaluate=False)
        ledger.admit()
    return {"step": step, "places": places}


def without_lease_ids(checkpoint):
    """As an older release saved it."""
    places = {
        env: cursor.model_copy(update={"lease_id": None}) for env, cursor in checkpoint["places"].items()
    }
    return checkpoint | {"places": places}


def assert_refused(ledger, checkpoint, problem):
    before = ledger.db.serialize()
    with pytest.raises(
        Conflict, match=f"does not match the checkpoint of step {checkpoint['step']}: .*{problem}"
    ):
        ledger.register_trainer(trainer(**checkpoint))
    assert ledger.db.serialize() == before


@pytest.mark.parametrize("saved", [dict, without_lease_ids])
def test_a_copy_that_lacks_its_log_is_refused(tmp_path, saved):
    ledger = opened(tmp_path / "db")
    train(ledger, 1)
    ledger.flush()
    checkpoint = saved(train(ledger, 2, 3))
    assert_refused(Ledger(shutil.copy(tmp_path / "db", tmp_path / "copy")), checkpoint, "ends at step 1")


@pytest.mark.parametrize("steps", [(1, 2), (1, 2, 3)])
def test_the_store_of_another_run_is_refused_however_far_it_got(steps):
    train(other := opened(), *steps)
    assert_refused(other, train(opened(), 1, 2), "another store")


@pytest.mark.parametrize("saved", [dict, without_lease_ids])
def test_a_store_that_replaced_a_lost_one_serves_its_checkpoint_but_no_earlier_one(saved, caplog):
    lost = opened()
    first, second = saved(train(lost, 1)), saved(train(lost, 2))
    with caplog.at_level(logging.WARNING, "distaff"):
        ledger = opened(**second)
        train(ledger, 3)
        ledger.register_trainer(trainer(**second))
    assert ["no record of the first 2 steps" in message for message in caplog.messages] == [True]
    assert keys(ledger.lease(3)) == [4, 5]
    assert_refused(ledger, first, "begins at a later step")


@pytest.mark.parametrize("saved", [dict, without_lease_ids])
@pytest.mark.parametrize("later_steps", [(), (3,)])
def test_a_store_that_never_heard_of_the_checkpoint_is_accepted(saved, later_steps):
    checkpoint = saved(train(ledger := opened(), 1, 2))
    for step in later_steps:
        train(ledger, step)
    ledger.register_trainer(trainer(**checkpoint))
    ledger.publish(2, evaluate=False)
    assert ledger.counts().by_state["trained"] == 4
    train(ledger, 3)
