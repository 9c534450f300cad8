"""What an environment's commands notice when they resume, and what they rightly ignore."""

import gzip
import json
import os
import shutil
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from distaff.environments import resolve_environments
from envlib import BaseEnv, Command, DistaffError, EnvRunner, Spool, hold_out, run_cli
from envlib.clients.http import rollout_api
from envlib.commands.evaluate import evaluate
from envlib.commands.process import process
from envlib.commands.resume import ServedRun
from envlib.config import APIServerConfig, RunConfig
from envlib.config.resume import env_rule
from envlib.data.fingerprints.digests import Digester
from envlib.data.holdout import splitting
from envlib.runtime import model_fingerprints as models
from envlib.storage.changes import compare
from envlib.storage.history import History
from envlib.storage.journal import settings_path
from envlib.storage.run_dir import checkpoint_path
from server.rollouts.api import RolloutApi
from tests.support import json_lines, save_tiny, scripted, serving

SOURCE = """
import json, random
from envlib import *
{top}

class Env(BaseEnv):
    def tasks(self, split):
        return {tasks}

    async def rollout(self, task, policy):
        from {helper} import REWARD
        await policy.chat("hello", max_tokens=2)
        return Episode(reward=REWARD, metrics={{"length": len(str(task))}})
"""
ROWS = "[row.fields for row in read_rows(self.config.data, ())]"
OWN_READER = "[json.loads(line) for line in open('rows.jsonl')]"
HELPERS = (f"helper_{number}" for number in count())


class Project:
    def __init__(self, tasks=ROWS, top="", data="rows.jsonl"):
        self.helper, self.data = next(HELPERS), data
        Path(f"{self.helper}.py").write_text("REWARD = 1.0")
        self.write_code(tasks, top)
        self.write_rows()

    def write_code(self, tasks, top=""):
        Path("env.py").write_text(SOURCE.format(tasks=tasks, top=top, helper=self.helper))

    def write_rows(self, rows=30, odd_one="a", **options):
        rows = [{"text": f"task {n}", "answer": odd_one if n == 17 else "a"} for n in range(rows)]
        Path("rows.jsonl").write_text("".join(json.dumps(row, **options) + "\n" for row in rows))

    def runner(self, url=None, **settings):
        (env,) = resolve_environments(RunConfig(env={"type": "env.py"})).values()
        config = env.cls.env_config_cls(data=self.data, group_size=2, **settings)
        return EnvRunner(env.cls(config, [APIServerConfig(base_url=url)] if url else []), 0, 1)

    async def inputs(self):
        await (runner := self.runner()).load()
        return runner.inputs.of_environment()

    async def worst_change(self, before):
        changes = compare(before, await self.inputs(), env_rule(self.runner().env.config))
        return max({change.severity for change in changes} - {"free"}, key="refused".__eq__, default=None)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    (tmp_path / "draft").mkdir()
    monkeypatch.chdir(tmp_path / "draft")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    "project",
    [
        {},
        {"tasks": "list(read_rows('rows.jsonl', ()))", "data": None},
        {"tasks": OWN_READER},
        {"tasks": OWN_READER, "data": None},
        {"tasks": f"range(len({OWN_READER}))", "data": None},
        {"tasks": "TABLE", "top": f"TABLE = {OWN_READER}", "data": None},
        {"tasks": "native.read_json('rows.jsonl').to_pylist()", "top": "import pyarrow.json as native"},
        {"tasks": "Dataset.from_list(TABLE)", "top": f"from datasets import Dataset; TABLE = {OWN_READER}"}
        | {"data": None},
    ],
)
async def test_one_changed_row_is_refused_and_the_same_rows_elsewhere_are_not(project, tmp_path):
    project = Project(**project)
    project.data = project.data and str(Path(project.data).resolve())
    before = await project.inputs()
    project.write_rows(sort_keys=True, separators=(",", ":"))
    os.chdir((tmp_path / "draft").rename(tmp_path / "final"))
    project.data = project.data and str(Path("rows.jsonl").resolve())
    assert await project.worst_change(before) is None
    project.write_rows(odd_one="b")
    assert await project.worst_change(before) == "refused"


async def test_rows_in_another_format_are_the_same_data(monkeypatch):
    monkeypatch.setattr(
        "envlib.runtime.redaction._secrets", {"another"}
    )  # a key that the path happens to hold
    before = await (project := Project()).inputs()
    Path("rows.json.gz").write_bytes(gzip.compress(json.dumps(json_lines("rows.jsonl")).encode()))
    project.data = "rows.json.gz"
    assert await project.worst_change(before) is None


async def test_an_edit_of_the_code_is_only_reported_unless_the_data_changed_too():
    before = await (project := Project()).inputs()
    Path(f"{project.helper}.py").write_text("REWARD = 0.5")
    assert await project.worst_change(before) == "reported"
    project.write_code(f"{ROWS}[:5]")
    assert await project.worst_change(before) == "reported"
    project.write_rows(odd_one="b")
    assert await project.worst_change(before) == "refused"


async def test_unseeded_tasks_and_a_file_of_output_are_not_refused():
    Path("log.jsonl").write_text("1\n")
    before = await (project := Project("[random.random()]", data=None)).inputs()
    assert await project.worst_change(before) == "reported"
    project.write_code("range(9)", top="LOG = 'log.jsonl'")
    before = await project.inputs()
    Path("log.jsonl").write_text("1\n2\n")
    assert await project.worst_change(before) is None


async def test_lazy_tasks_are_not_generated():
    top = "class Lazy:\n    __len__ = lambda self: 10**6\n    __getitem__ = lambda self, index: 1 / 0"
    before = await (project := Project("Lazy()", top, data=None)).inputs()
    assert await project.worst_change(before) is None


def test_a_digest_sees_the_contents_of_any_task_and_nothing_else():
    class Plain:
        def __init__(self, value):
            self.value, self.itself = value, self

    @dataclass(slots=True)
    class Slotted:
        value: object

    def in_array(value):
        return np.array([0] * 2000 + [value] + [0] * 2000)

    def after_padding(value):
        (spool := Spool()).put("x" * next(padding))
        return spool.put(f"\ud800{value}")

    padding = count()
    for wrap in (Plain, Slotted, in_array, after_padding, lambda n: partial(max, n), lambda n: lambda: n):
        first, same, other = (Digester()([wrap(value), object()]) for value in (1, 1, 2))
        assert first == same != other
    assert list({0, 8}) != list({8, 0})
    assert Digester()({0, 8}) == Digester()({8, 0})


def test_the_weights_fingerprint_samples_every_tensor_however_they_are_sharded(monkeypatch):
    def fingerprint(folder, *shards):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text('{"model_type": "llama"}')
        for number, shard in enumerate(shards):
            save_file(shard, f"{folder}/model-{number}.safetensors")
        return models.model_fingerprints(Path(folder))

    monkeypatch.setattr(models, "SAMPLED_BYTES", 1024)
    a, b = np.arange(9000.0), np.ones(9000)
    whole = fingerprint("whole", {"a": a, "b": b})
    assert whole == fingerprint("sharded", {"b": b}, {"a": a}) != fingerprint("tuned", {"a": a, "b": b * 2})


def test_a_tasks_side_does_not_depend_on_the_other_tasks(caplog):
    tasks = [f"question {number}" for number in range(2000)]
    held = hold_out(tasks, 0.25, str)[1]
    assert len(held) == pytest.approx(500, abs=60)
    for part in (tasks[:40], tasks[::-7]):
        assert hold_out(part, 0.25, str)[1] == [task for task in held if task in part]
    assert (hold_out(tasks, 0, str)[1], hold_out(tasks, 1, str)[0], caplog.text) == ([], [], "")
    hold_out(held[:3], 0.25, str)
    hold_out(tasks[:3], 1e-9, str)
    assert "none is left for training" in caplog.text and "none is held out" in caplog.text


@pytest.fixture
def server(tiny_folder):
    with scripted(str(shutil.copytree(tiny_folder, Path("model").resolve())), lambda _: "hi") as served:
        yield served


async def test_predictions_are_reused_only_for_the_same_tasks_and_weights(server, caplog):
    project, (url, requests) = Project(), server

    async def sampled(allow=False, eval_tasks=4):
        requests.clear()
        await evaluate(project.runner(url, eval_tasks=eval_tasks), Path("saved.jsonl"), allow)
        return len(requests), len(list(Path().glob("saved*.jsonl")))

    assert [await sampled(), await sampled(eval_tasks=6), await sampled()] == [(4, 1), (2, 1), (0, 1)]
    Path(f"{project.helper}.py").write_text("REWARD = 0.5")
    assert [await sampled(), await sampled()] == [(0, 1), (0, 1)]
    assert caplog.text.count("after its line 6 the code changed") == 2
    project.write_code(f"{ROWS}[::-1]")
    assert await sampled() == (4, 2)
    save_tiny("model", seed=1)
    assert await sampled() == (4, 3)
    assert "the model's weights changed" in caplog.text
    assert [await sampled(allow=True), await sampled()] == [(0, 3), (0, 3)]


async def test_a_dump_is_not_continued_with_another_weight_version(inference_url):
    runner = partial(Project().runner, inference_url, total_steps=1, data_path_to_save_groups="dump.jsonl")
    await process(runner())
    rollout_api(inference_url, 1).call("/update_weight_version", {"new_version": "3"})
    await process(runner())
    assert sorted(path.name for path in Path().glob("dump*.jsonl")) == ["dump.jsonl", "dump_1.jsonl"]


SPLIT = "hold_out(range(30), 0.2, str)[split == 'eval']"


async def test_predictions_of_the_first_release_keep_their_split(server):
    project, (url, requests), path = Project(SPLIT, data=None), server, Path("saved.jsonl")
    with splitting(lambda: "ranked"):
        await evaluate(project.runner(url, eval_tasks=2), path)
    settings = json.loads(settings_path(path).read_text())["settings"]
    settings_path(path).write_text(json.dumps({"format": 1, "settings": settings}))
    for _ in range(2):
        await evaluate(runner := project.runner(url), path)
        assert (len(runner.env.cached_tasks("eval")), len(requests)) == (6, 6)
    await evaluate(runner := project.runner(url, temperature=1), path)
    assert runner.env.cached_tasks("eval") == hold_out(range(30), 0.2, str)[1]
    assert json.loads(settings_path(Path("saved_1.jsonl")).read_text())["format"] == 2


async def test_an_environment_started_by_hand_keeps_its_runs_split_and_data():
    project, run_dir = Project(f"hold_out({ROWS}, 0.2, str)[split == 'eval']"), Path("run")
    checkpoint_path(run_dir, 3).mkdir(parents=True)  # and no history, as the first release leaves it

    async def join(allow=False):
        run, runner = ServedRun(rollout_api(url, 5)), project.runner()
        with splitting(run.split):
            await runner.load()
        run.join(runner, runner.inputs.of_environment(), allow)
        return runner.inputs.split

    with serving(RolloutApi(run_dir).app()) as url:
        assert [await join(), await join()] == ["ranked", "ranked"]
        project.write_rows(31)
        saved = (run_dir / "history.json").read_bytes()
        with pytest.raises(DistaffError, match=r"the data changed \(.*rows.jsonl\).*--allow-changes"):
            await join()
        assert (run_dir / "history.json").read_bytes() == saved
        assert [await join(allow=True), await join()] == ["ranked", "ranked"]
    assert History.read(run_dir).changes[0]["severity"] == "allowed"


@pytest.mark.parametrize(("config", "held_out"), [("format: 1", 6), ("seed: 0", None)])
def test_a_command_gets_its_dashed_option_and_its_configs_split(monkeypatch, config, held_out):
    async def show(runner, max_rows):
        seen.append((max_rows, len(hold_out(range(30), 0.2, str)[1])))

    seen, default = [], len(hold_out(range(30), 0.2, str)[1])
    Path("config.yaml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["env.py", "show", "--max-rows", "3", "--config", "config.yaml"])
    monkeypatch.setattr("envlib.commands.cli.command", nullcontext)
    run_cli(BaseEnv, show=Command(show, "show", {"max-rows": {"type": int}}))
    assert seen == [(3, held_out or default)]
