"""Commands and servers that the tests of the ready-made environments share."""

import contextlib
import re

import pytest
import yaml

from envlib.commands.process import process
from tests.support import ROOT, finished, json_lines, runner_for, scripted

LIBRARIES = ROOT / "tests/environments/ready_made/libraries"


def last_user_message(prompt):
    """The message in a prompt of the tiny tokenizer's chat template."""
    return re.findall(r"<start>user\n(.*?)<end>", prompt, re.DOTALL)[-1]


@contextlib.contextmanager
def answering(folder, reply):
    """A server that answers the last user message with `reply(message)`."""
    with scripted(folder, lambda prompt: reply(last_user_message(prompt)) + "<end>", 10**6) as (url, _):
        yield url


async def processed(cls, url, path, /, **settings):
    """The groups that `process` writes."""
    settings = {"group_size": 2, "total_steps": 2, "max_tokens": 10**5} | settings
    await process(await runner_for(cls, url, data_path_to_save_groups=str(path), **settings))
    return json_lines(path)


def python_with(name):
    """The Python of one of the virtual environments that `make test-ready-made` builds."""
    python = ROOT / f".venv-{name}/bin/python"
    if not python.exists():
        pytest.fail(f"{python} is missing. Run `make test-ready-made`")
    return python


def write_config(folder, model, env, **trainer):
    trainer = {"steps": 1, "groups_per_step": 2, "learning_rate": 0.01, "device": "cpu"} | trainer
    values = {"model": model, "env": env, "trainer": trainer, "inference": {"device": "cpu"}}
    (folder / "run.yaml").write_text(yaml.safe_dump(values))
    return folder / "run.yaml"


def distaff(python, *words, cwd, status=0):
    """Run this tree's command, and return its output."""
    code = "import distaff.cli; distaff.cli.main()"
    path = f"PYTHONPATH={ROOT}"
    ended, output = finished("env", path, python, "-P", "-c", code, *words, cwd=cwd)
    assert ended == status, output
    return output


def assert_trained(run_dir, step, *envs):
    metrics = json_lines(run_dir / "metrics.jsonl")[-1]
    assert metrics["step"] == step
    assert metrics["train/grad_norm"] > 0
    assert [metrics[f"eval/{name}/errors"] for name in envs] == [0] * len(envs)
