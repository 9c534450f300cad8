"""The commands that `test_manual.py` only parses, run as processes with the real model.

Each is as its page has it, but on free ports and with flags that make it brief or its model small.
"""

import collections
import contextlib
import json
import re
import shutil
import sys

import pytest
import yaml

from envlib.config import loopback_url
from tests.manual import SHORT, blocks, commands
from tests.support import (
    DISTAFF,
    PRETRAINED,
    ROOT,
    finished,
    free_port,
    json_lines,
    real_data,
    started,
    wait_for_health,
)

pytestmark = pytest.mark.long


class Terminal:
    def __init__(self, folder, background):
        self.folder, self._background = folder, background
        self.ports = collections.defaultdict(free_port)

    def url(self, port=9001):
        return loopback_url(self.ports[port])

    def _command(self, words):
        program = {"distaff": DISTAFF, "python": sys.executable}.get(words[0], words[0])
        address = re.compile(r"http://127\.0\.0\.1:(\d+)")
        return [program, *(address.sub(lambda found: self.url(int(found[1])), word) for word in words[1:])]

    def run(self, words, *more):
        status, output = finished(*self._command(words), *more, cwd=self.folder)
        assert status == 0, output
        return output

    def ask(self, words, *more):
        """An environment's command, against the server that stands for port 9001."""
        return self.run(words, "--openai.base_url", f"{self.url()}/v1", "--env.eval_tasks", 2, *more)

    def start(self, words, *more, log):
        return self._background.enter_context(started(*self._command(words), *more, cwd=self.folder, log=log))

    def serve(self, words=("distaff", "infer", "--model", PRETRAINED), port=9001):
        log = self.folder / f"{port}.log"
        wait_for_health(self.start(words, "--port", self.ports[port], log=log), self.url(port), log)

    def steps(self, run):
        return [line["step"] for line in json_lines(self.folder / "runs" / run / "metrics.jsonl")]


@pytest.fixture
def terminal(tmp_path):
    (tmp_path / "environments").symlink_to(ROOT / "environments")
    shutil.copy(ROOT / "configs/demo.yaml", tmp_path / "my.yaml")
    with contextlib.ExitStack() as background:
        yield Terminal(tmp_path, background)


def page(name):
    """The commands of each block."""
    return [commands(block) for language, block in blocks(ROOT / f"docs/{name}.md") if language == "sh"]


def evaluated(output):
    """Whether it printed a reward, which it does not if every episode failed."""
    [line] = re.findall(r"^\{.*", output, re.MULTILINE)
    return 0 <= json.loads(line)["reward"] <= 1


def test_running_with_one_command_and_using_the_result(terminal):
    demo, mine = page("running")[0]
    terminal.run(demo, *SHORT)
    terminal.run(mine, *SHORT)
    assert terminal.steps("demo") == terminal.steps("mine") == [0, 1]
    export, infer, *evaluations = page("learning")[-1]
    terminal.run(export)
    terminal.serve(infer)
    for words in evaluations:
        assert evaluated(terminal.ask(words))


def test_running_by_hand(terminal):
    api, infer, serve, train = page("running")[1]
    terminal.serve(api, 8000)
    terminal.serve(infer)
    servers = ["--env.rollout_server_url", terminal.url(8000), "--openai.base_url", f"{terminal.url()}/v1"]
    env = terminal.start(serve, *servers, "--env.eval_tasks", 2, log=terminal.folder / "env.log")
    ports = [f"--set=api.port={terminal.ports[8000]}", f"--set=inference.port={terminal.ports[9001]}"]
    terminal.run(train, *SHORT, *ports)
    assert (env.wait(60), terminal.steps("manual")) == (0, [0, 1])


def test_servers_that_are_running(terminal):
    [(_, running), (hosted,)] = page("inference")
    terminal.serve(port=8100)
    terminal.serve(port=8101)
    terminal.run(running, *SHORT)
    assert terminal.steps("demo") == [0, 1]

    terminal.run(["distaff", "new", "my_env"])
    places = {"https://HOST/v1": "http://127.0.0.1:8100/v1", "NAME": PRETRAINED}
    assert evaluated(terminal.run([places.get(word, word) for word in hosted], "--env.eval_tasks", 2))


def test_memagent(terminal):
    [_, (build,), (ruler,)] = page("memagent")  # tests/contract runs the first, which needs vLLM
    for name in ("hotpot_train.json", "hotpot_dev_distractor_v1.json"):
        (terminal.folder / name).symlink_to(real_data("hotpotqa/dev.json"))
    terminal.run(build, "--questions", 2)
    assert len(json_lines(terminal.folder / "train_200.jsonl")) == 2
    terminal.serve()
    assert "sub_em" in terminal.ask(ruler, "--questions", 1, "--documents", 12)
    for name in ("memory", "whole_context"):
        assert len(json_lines(terminal.folder / f"runs/ruler/{name}_12.jsonl")) == 1


def test_longproc(terminal):
    [(run, evaluate)] = page("longproc")
    (terminal.folder / "LongProc").mkdir()
    (terminal.folder / "LongProc/data").symlink_to(real_data("longproc"))
    terminal.run(run, *SHORT)
    assert terminal.steps("longproc") == [0, 1]
    terminal.serve()
    assert evaluated(terminal.ask(evaluate, "--env.max_tokens", 16))


def test_punchline(terminal):
    [(infer, run)] = page("punchline")
    terminal.serve(infer, 9002)
    terminal.run(run, *SHORT, f"--set=env.data={real_data('jokes/jokes.csv')}")
    assert terminal.steps("punchline") == [0, 1]


@pytest.mark.parametrize("block", range(5))
def test_a_learning_recipe(terminal, block):
    (terminal.folder / "examples").symlink_to(ROOT / "examples")
    files = {"train.json": "hotpotqa/dev.json", "held_out.jsonl": "hotpotqa/dev_columnar.jsonl"}
    for name, source in (files | {"jokes.csv": "jokes/jokes.csv"}).items():
        (terminal.folder / name).symlink_to(real_data(source))
    for words in page("learning")[block]:
        if "demonstrate" in words:
            terminal.run(words, "--tasks", 2)
            continue
        envs = ["env.0", "env.1"] if "examples/reasoning_gym.yaml" in words else ["env"]
        settings = [f"{env}.eval_tasks=2" for env in envs]
        settings += ["env.memory_tokens=8"] if "hotpotqa" in words[2] else []
        if words[1] != "eval":  # after one step of SFT, a group's rewards are still equal
            settings += [f"{env}.ensure_scores_are_not_same=false" for env in envs]
            settings += ["trainer.steps=1", "trainer.groups_per_step=1", "trainer.warmup_steps=0"]
        output = terminal.run(words, *(f"--set={setting}" for setting in settings))
        assert ('/reward": ' if words[1] == "eval" else "The trained model is in") in output


def test_will_it_fit(terminal):
    mine, large = page("scaling")[0]
    assert "GiB" in terminal.run(mine, "--tokens", 1024)
    assert "GiB" in terminal.run(large, f"--set=model={PRETRAINED}", "--tokens", 1024)


def test_changing_an_atropos_environments_imports(terminal, monkeypatch):
    rewrite, process, run = page("atropos")[0]
    monkeypatch.setenv("TOY_MODEL", PRETRAINED)
    shutil.copy(ROOT / "tests/atropos/capitals_env.py", terminal.folder / "my_env.py")
    layout = {"env": {"total_steps": 1, "data_path_to_save_groups": "groups.jsonl"}, "slurm": False}
    (terminal.folder / "old.yaml").write_text(yaml.safe_dump(layout))
    terminal.run(rewrite)
    terminal.serve()
    terminal.run(process)
    assert len(json_lines(terminal.folder / "groups.jsonl")) == 1
    terminal.run(run, *SHORT)
    assert terminal.steps("demo") == [0, 1]
