"""A program that was written against the last release keeps working, and a run that it wrote resumes."""

import ast
import importlib
import inspect
import json
import shutil
import sys

import pytest
import torch
import yaml

from distaff.environments import resolve_environments
from envlib import hold_out
from envlib.compat.importer import TABLE
from envlib.config import RunConfig
from envlib.config.loading import load_config
from envlib.storage.history import History
from envlib.storage.run_dir import read_metrics
from tests import released
from tests.support import DISTAFF, TOY, finished, group_from, runner_for
from tests.toy_env import Toy


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return released.extract(tmp_path_factory.mktemp("release"))


def members_of(cls):
    """Instance attributes and fields too, which the class itself does not have."""
    names = set(dir(cls))
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in (*released.PACKAGES, "distaff"):
            [node] = ast.parse(inspect.getsource(base)).body
            names |= released.definitions(node).keys() | released.instance_attributes(node)
    return names


def accepts(function, node):
    """Whether a call by position or by keyword reaches the same parameter as it did in the release."""
    positional, keyword_only = released.parameters(node)
    renamed = TABLE.get(function.__module__, {}).get("parameters", {}).get(function.__qualname__, {})
    current = dict(inspect.signature(function).parameters)
    if (first := next(iter(current), None)) in ("self", "cls"):
        del current[first]
    names = [renamed.get(name, name) for name in positional + keyword_only]
    added = [parameter for name, parameter in current.items() if name not in names]
    return (
        list(current)[: len(positional)] == names[: len(positional)]
        and set(names) <= current.keys()
        and all(one.default is not one.empty or "VAR" in one.kind.name for one in added)
    )


def faults_of(value, node):
    if isinstance(node, released.FUNCTIONS) and callable(value) and not accepts(value, node):
        yield ": its parameters differ"
    if isinstance(node, ast.ClassDef):
        members = released.definitions(node)
        missing = (members.keys() | released.instance_attributes(node)) - members_of(value)
        yield from (f".{name} is missing" for name in missing)
        if released.is_dataclass(node) and not accepts(value.__init__, node):
            yield ": its fields differ"
        for name, member in members.items():
            yield from (f".{name}{fault}" for fault in faults_of(getattr(value, name, None), member))


def test_every_released_module_has_its_names_members_and_parameters(release):
    faults, count = [], 0
    for name, tree in released.modules(release):
        module = importlib.import_module(name)
        for attribute, node in released.definitions(tree).items():
            count += 1
            if hasattr(module, attribute):
                faults += [f"{name}.{attribute}{f}" for f in faults_of(getattr(module, attribute), node)]
            else:
                faults.append(f"{name}.{attribute} is missing")
    assert count > 700
    assert faults == []


def test_old_keywords_attributes_and_overrides_reach_the_current_code():
    maths, ranks = importlib.import_module("trainer.maths"), importlib.import_module("trainer.ranks")
    assert maths.ratios(new=torch.tensor([1.0]), old=torch.tensor([1.0])).tolist() == [1.0]
    assert maths.advantages([0.0, 2.0], "dr_grpo").tolist() == [-1.0, 1.0]

    class Doubling(ranks.Ranks):
        def total(self, values):
            return 2 * super().total(values)

    world = Doubling(torch.device("cpu"), size=1)
    assert world.all_reduce(torch.tensor(3)) == 6
    world.tensor_size = 4
    assert (world.tp_size, world.size) == (4, 1)


def test_a_users_own_module_of_an_old_name_is_left_alone(tmp_path):
    (tmp_path / "server").mkdir()
    (tmp_path / "server/__init__.py").touch()
    (tmp_path / "server/api.py").write_text("print('mine')")
    assert finished(sys.executable, "-c", "import envlib, server.api", cwd=tmp_path) == (0, "mine\n")


def test_an_old_path_works_as_a_programs_first_import(tmp_path):
    code = "from launcher.cli import main; main()"
    assert "distaff" in finished(sys.executable, "-c", code, "--help", cwd=tmp_path)[1].split()


@pytest.fixture(scope="module")
def copies(release, tmp_path_factory):
    """The released environments, examples and benchmarks, away from the rest of their source."""
    folder = tmp_path_factory.mktemp("copies")
    for name in ("examples", "benchmarks"):
        shutil.copytree(release / name, folder / name)
    for name in ("memagent", "longproc", "punchline"):
        shutil.copy(release / f"environments/{name}.py", folder / f"my_{name}.py")
    return folder


def test_every_import_of_the_released_programs_resolves(release):
    programs = [
        path for name in ("environments", "examples", "benchmarks") for path in (release / name).rglob("*.py")
    ]
    nodes = [node for path in programs for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.partition(".")[0] in released.PACKAGES]
    assert len(ours) > 150
    exec("\n".join(map(ast.unparse, ours)), {})


@pytest.mark.parametrize("name", ["memagent", "longproc", "punchline", "maths", "lookup", "agent"])
async def test_a_copy_of_a_released_environment_gives_a_group(name, copies, tiny_folder, inference_url):
    (copies / "jokes.jsonl").write_text(json.dumps({"title": "Why?", "selftext": "Because.", "score": 75}))
    settings = {
        "memagent": {},
        "longproc": {"task": "path_traversal", "path_steps": 1, "answer_only": True, "max_tokens": 8},
        "punchline": {
            "data": str(copies / "jokes.jsonl"),
            "reward_model": tiny_folder,
            "held_out": 0,
            "max_tokens": 8,
        },
    }
    path = copies / (f"my_{name}.py" if name in settings else f"examples/{name}.py")
    (env,) = resolve_environments(RunConfig(env={"type": str(path)})).values()
    assert env.cls.__module__ == f"distaff_env_{path.stem}"
    runner = await runner_for(env.cls, inference_url, group_size=2, **settings.get(name, {}))
    group = await group_from(runner, 0)
    assert (group.errors, len(group.rewards())) == ([], 2)


async def test_the_engine_names_that_the_released_ruler_command_uses(inference_url):
    env = (await runner_for(Toy, inference_url)).env
    env._splits = {"train": [], "eval": [7, 8]}
    assert (await env._play_all("ruler", env._tasks("eval"), None))["tasks"] == 2


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("gpu.py --tiny", "| nothing shared |"),
        *(
            pytest.param(command, expected, marks=pytest.mark.long)
            for command, expected in [
                ("long_document.py", '"tokens": 1000000'),
                ("overlap.py", "| asynchronous, partial rollouts | 6 |"),
                ("scale.py batch", "| batch | 1,024 |"),
                ("viewer.py", "all 100,000 episodes"),
            ]
        ),
    ],
)
def test_a_copy_of_a_released_benchmark_runs(copies, command, expected):
    status, output = finished(sys.executable, *command.split(), cwd=copies / "benchmarks")
    assert (status, expected in output) == (0, True), output


SPLITTING = """
from envlib.data.holdout import hold_out

class Splitting(Toy):
    name = "toy"

    def tasks(self, split):
        return hold_out(range(30), 0.2, str)[split == "eval"]

    async def rollout(self, task, policy):
        episode = await super().rollout(task, policy)
        return Episode(reward=episode.reward, metrics={"task": task})
"""


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_that_the_release_wrote_resumes(release, tiny_folder, tmp_path, monkeypatch, lora_rank):
    """It keeps its held-out tasks, also after the project's folder is renamed."""
    draft, final = tmp_path / "draft", tmp_path / "final"
    shutil.copytree(tiny_folder, draft / "model")
    (draft / "toy.py").write_text(TOY.read_text() + SPLITTING)
    trainer = {"groups_per_step": 2, "learning_rate": 0.01, "device": "cpu", "lora_rank": lora_rank}
    env = {"type": "toy.py:Splitting", "eval_tasks": 30}
    values = {"model": str(draft / "model"), "env": env, "inference": {"device": "cpu"}}
    (draft / "toy.yaml").write_text(yaml.safe_dump(values | {"trainer": trainer}))
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release))
        code = "import launcher.cli as cli; print(cli.__file__); cli.main()"
        arguments = ["run", "toy.yaml", "--run-dir", "run", "--set=trainer.steps=1"]
        status, output = finished(sys.executable, "-c", code, *arguments, cwd=draft)
    assert (status, str(release) in output) == (0, True), output
    before = read_metrics(draft.rename(final) / "run")
    config = ["run/config.yaml"] if lora_rank else ["toy.yaml", f"--set=model={final / 'model'}"]
    status, output = finished(DISTAFF, "run", *config, "--run-dir=run", "--set=trainer.steps=2", cwd=final)
    assert status == 0, output
    *earlier, last = read_metrics(final / "run")
    assert (earlier, last["step"]) == (before, 2)
    assert "from step 1" in (final / "run/logs/train.log").read_text()
    assert last["train/logprob_gap"] < 1e-3
    assert (last["eval/toy/tasks"], last["eval/toy/task"]) == (6, pytest.approx(before[0]["eval/toy/task"]))
    assert len(hold_out(range(30), 0.2, str)[1]) != 6
    # Every later resume, and `evaluate --config`, read these two.
    saved = load_config(str(final / "run/config.yaml"))
    assert (History.read(final / "run").split, saved.split_rule) == ("ranked", "ranked")
