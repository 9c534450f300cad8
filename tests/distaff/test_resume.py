"""What `distaff run` and a replay refuse to resume, what they record, and that a run survives a move."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from distaff.environments import load_with_env_files, resolve_environments
from distaff.export import export
from distaff.launcher.resume import Resume
from envlib import DistaffError
from envlib.config import RunConfig
from envlib.storage.history import History
from envlib.storage.run_dir import HISTORY, STORE, checkpoint_path, list_checkpoints, read_metrics
from tests.support import DISTAFF, TOY, awkward_groups, finished, save_tiny
from trainer.learner import Learner
from trainer.offline import replay

READING = """
from envlib import read_rows

class Reading(Toy):
    def tasks(self, split):
        return [row.need("n") for row in read_rows(self.config.data, ["n"])]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, tiny_folder, monkeypatch):
    shutil.copytree(tiny_folder, tmp_path / "draft/model")
    monkeypatch.chdir(folder := tmp_path / "draft")
    Path("toy.py").write_text(TOY.read_text() + READING)
    Path("rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(20)))
    env = {"type": "toy.py:Reading", "data": str(folder / "rows.jsonl"), "judge_key": "hunter2"}
    trainer = {"steps": 1, "groups_per_step": 2, "device": "cpu"}
    values = {"model": str(folder / "model"), "env": env, "trainer": trainer, "inference": {"device": "cpu"}}
    Path("toy.yaml").write_text(json.dumps(values))
    return folder


def snapshot():
    return {
        path: path.read_bytes()
        for path in Path("run").rglob("*")
        if path.is_file() and "logs" not in path.parts
    }


def launch(*overrides, allow=False):
    """The launcher's check, without any process."""
    config = load_with_env_files("toy.yaml", list(overrides))
    Path("run").mkdir(exist_ok=True)
    Resume(Path("run"), config, resolve_environments(config), allow).approve({})


def changes():
    return [(change["after_step"], change["what"]) for change in History.read(Path("run")).changes]


def test_a_moved_run_refuses_other_data_untouched_and_goes_on_when_told_to(project):
    def run(*flags):
        return finished(DISTAFF, "run", *flags, "--run-dir", "run")

    assert run("toy.yaml")[0] == 0
    os.chdir(project.rename(project.with_name("final")))
    Path("rows.jsonl").write_text('{"n": 99}\n')
    before, resume = snapshot(), ["run/config.yaml", "--set=trainer.steps=2"]
    status, output = run(*resume)
    assert (status, "the data changed" in output, snapshot() == before) == (1, True, True), output
    Path("toy.py").write_text(Path("toy.py").read_text() + "# mended\n")
    status, output = run(*resume, "--allow-changes")
    assert (status, output.count("code changed"), len(read_metrics(Path("run")))) == (0, 1, 3), output
    assert {(1, "trainer.steps"), (1, "model"), (1, str(Path("rows.jsonl").resolve()))} <= set(changes())
    assert len(changes()) == len(set(changes()))
    assert "hunter2" not in Path("run", HISTORY).read_text()


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trainer.algorithm=rloo", "trainer.algorithm was 'grpo' and is now 'rloo'"),
        ("trainer.kl_coef=0.1", "trainer.kl_coef"),
        ("env.temperature=1", "env.temperature"),
        (lambda: save_tiny("model", seed=1), "the model's weights changed"),
        (lambda: edit("model/chat_template.jinja", "assistant", "bot"), "the chat template changed"),
        (lambda: edit("model/tokenizer.json", "<start>", "<begin>"), "vocabulary changed"),
    ],
)
def test_a_change_that_spoils_a_run_is_refused_until_it_is_allowed_once(change, message):
    launch()
    checkpoint_path(Path("run"), 4).mkdir(parents=True)
    before, overrides = snapshot(), [change] if isinstance(change, str) else []
    if not overrides:
        change()
    with pytest.raises(DistaffError, match=f"{message}.*--allow-changes"):
        launch(*overrides)
    assert snapshot() == before
    launch(*overrides, allow=True)
    recorded = changes()
    launch(*overrides)
    assert changes() == recorded and recorded[0][0] == 4


def test_free_keys_are_recorded_and_what_cannot_continue_is_always_refused():
    launch()
    checkpoint_path(Path("run"), 4).mkdir(parents=True)
    free = {"trainer.steps": 9, "trainer.learning_rate": 1, "trainer.micro_batch_tokens": 9, "env.weight": 2}
    launch(*(f"{key}={value}" for key, value in free.items()))
    assert set(changes()) == {(4, key) for key in free}
    for override in ("trainer.lora_rank=2", "trainer.optimizer=adamw_8bit", "env.name=other"):
        with pytest.raises(DistaffError, match=r"for a new run$"):
            launch(override, allow=True)
    edit(Path("run", HISTORY), '"format": 1', '"format": 99')
    with pytest.raises(DistaffError, match=f"{HISTORY} has format 99"):
        launch()


def test_an_attempt_with_other_weights_and_no_checkpoint_is_archived():
    launch()
    Path("run", STORE).touch()
    save_tiny("model", seed=1)
    launch()
    assert (Path("run/attempts/1", STORE).exists(), changes()) == (True, [])


GROUPS = [group for seed in range(3) for group in awkward_groups(seed)]


def replayed(groups, allow=False, **trainer):
    Path("dump.jsonl").write_text("".join(group.model_dump_json() + "\n" for group in groups))
    trainer = {"groups_per_step": 2, "learning_rate": 0.01, "device": "cpu"} | trainer
    replay(
        RunConfig(model=str(Path("model").resolve()), trainer=trainer),
        Path("dump.jsonl"),
        Path("run"),
        None,
        allow,
    )
    return [line["train/groups"] for line in read_metrics(Path("run"))]


@pytest.mark.parametrize("has_history", [True, False])
def test_a_replay_takes_each_group_once_when_the_dump_grows(has_history, caplog):
    assert replayed(GROUPS[:3]) == [2, 1]
    if not has_history:
        Path("run", HISTORY).unlink()
    assert replayed(GROUPS, groups_per_step=3, learning_rate=0.02) == [2, 1, 3]
    assert "trainer.learning_rate was 0.01 and is now 0.02" in caplog.text


def test_a_replay_refuses_other_groups_before_its_position_and_another_algorithm():
    replayed(GROUPS[:2])
    before = snapshot()
    for groups, trainer, message in [
        (GROUPS[::-1], {}, "the first 2 groups of dump.jsonl"),
        (GROUPS[:1], {}, "the first 2 groups of dump.jsonl"),
        (GROUPS, {"algorithm": "rloo"}, "trainer.algorithm"),
    ]:
        with pytest.raises(DistaffError, match=message):
            replayed(groups, **trainer)
    assert snapshot() == before
    assert replayed(GROUPS[::-1], allow=True, steps=1) == [2]
    assert replayed(GROUPS[::-1], steps=2) == [2, 2]
    assert (1, "dump.jsonl") in changes()


def test_a_replay_saves_on_a_stop_signal(monkeypatch):
    def step(*args, **kwargs):
        signal.raise_signal(signal.SIGTERM)
        return original(*args, **kwargs)

    original = Learner.step
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Learner, "step", step)
        replayed(GROUPS)
    assert list_checkpoints(Path("run")) == [checkpoint_path(Path("run"), 1)]
    assert replayed(GROUPS) == [2, 2, 2]


def test_an_adapter_is_merged_only_into_its_own_base_wherever_that_has_moved(project):
    replayed(GROUPS[:2], lora_rank=2)
    export(Path("run"), Path("before"), None, True, "float32")
    os.chdir(project.rename(project.with_name("final")))
    export(Path("run"), Path("after"), None, True, "float32")
    torch.testing.assert_close(load_file("after/model.safetensors"), load_file("before/model.safetensors"))
    export(Path("run"), Path("adapter"), None, False, "float32")
    assert str(Path("model").resolve()) in Path("adapter/adapter_config.json").read_text()
    save_tiny("model", seed=1)
    with pytest.raises(DistaffError, match=r"not those that .* was trained on"):
        export(Path("run"), Path("wrong"), None, True, "float32")
    with pytest.raises(DistaffError, match="the model's weights changed"):
        replayed(GROUPS, lora_rank=2)
