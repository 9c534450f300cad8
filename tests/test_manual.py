"""The manual's commands and code blocks. Four pages are followed for real, and the others are parsed.

`test_manual_long.py` runs those others.
"""

import contextlib
import itertools
import logging
import re
import runpy
import sys

import httpx
import pytest
import transformers

import distaff.cli
import envlib.commands.cli
from distaff.environments import load_with_env_files, resolve_environments
from tests.manual import PAGES, SHORT, blocks, commands
from tests.support import DISTAFF, PRETRAINED, ROOT, embedded, finished, json_lines, started

FOLLOWED = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in ("environments", "inspecting", "results")),
]


@pytest.fixture
def call(monkeypatch, tmp_path):
    """Runs a command in this process, which has imported torch already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for owner, name in [
        (sys, "excepthook"),
        *((logging.getLogger("distaff"), n) for n in ("handlers", "propagate")),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def call(program, *words):
        monkeypatch.setattr(sys, "argv", list(words) if program == "python" else [program, *words])
        return runpy.run_path(words[0], run_name="__main__") if program == "python" else distaff.cli.main()

    return call


def test_a_new_user_can_follow_it(call, tmp_path, capsys):
    url = None
    with contextlib.ExitStack() as servers:
        for language, block in itertools.chain.from_iterable(map(blocks, FOLLOWED)):
            if language == "python" and (named := re.match(r"# (\w+\.py)\n", block)):
                (tmp_path / named[1]).write_text(block)
            elif "class MiddleEnv" in block:
                assert block == (tmp_path / "middle.py").read_text()
            elif language == "python":
                exec(block)
            for words in commands(block) if language == "sh" else []:
                match words:
                    case ["make", target]:
                        assert finished("make", "-n", target, cwd=ROOT)[0] == 0
                    case ["pytest"]:
                        assert "3 passed" in finished(sys.executable, "-m", "pytest")[1]
                    case ["distaff", "infer", "--model", model]:
                        url = servers.enter_context(embedded(model))
                    case ["distaff", "view", path]:
                        with started(DISTAFF, "view", path, "--no-browser") as viewer:
                            address = re.search(r"http://[\d.:]+", viewer.stdout.readline())[0]
                            assert (
                                httpx.get(f"{address}/api/summary", timeout=60).json()["model"] == PRETRAINED
                            )
                    case ["distaff", "doctor", *_]:
                        call(*words, *([f"--set=inference.urls={url}"] if url else []))
                    case ["distaff", "run" | "train", *_]:
                        call(*words, *SHORT)
                    case ["python", *_]:
                        call(*words, "--openai.base_url", url, "--env.eval_tasks", "2")
                    case _:
                        call(*words)
    assert capsys.readouterr().out.count("No fault was found") == 2
    for path in ("sft.jsonl", "pairs.jsonl", "runs/middle/metrics.jsonl", "runs/middle-replay/metrics.jsonl"):
        assert json_lines(path)
    assert transformers.AutoModelForCausalLM.from_pretrained("model").num_parameters() > 1e8


@pytest.mark.parametrize("page", sorted(set(PAGES) - set(FOLLOWED)), ids=lambda page: page.stem)
def test_the_other_commands_parse_and_their_configs_load(page, call, tmp_path, monkeypatch):
    def check_config(args):
        if "config" in args:
            config = load_with_env_files(args.config, args.set)
            assert resolve_environments(config)

    for name in ("run", "sft", "eval", "api", "infer", "train", "doctor", "export", "view"):
        monkeypatch.setattr(distaff.cli, f"_{name}", check_config)
    monkeypatch.setattr(envlib.commands.cli.asyncio, "run", lambda work: work.close())
    for folder in ("environments", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "my.yaml").write_text("model: m\nenv: {type: my_env.py}")
    (tmp_path / "old.yaml").write_text("env: {group_size: 4}")
    base = "envlib.atropos" if page.stem == "atropos" else "envlib"
    source = f"from {base} import BaseEnv\nclass Mine(BaseEnv): ...\nif __name__ == '__main__': Mine.cli()"
    (tmp_path / "my_env.py").write_text(source)
    for language, block in blocks(page):
        assert language == "sh"
        assert finished("bash", "-n", "-c", block) == (0, "")
        for words in commands(block):
            if words[0] == "distaff" or (
                words[0] == "python" and not re.match("benchmarks/|.*sweep", words[1])
            ):
                call(*words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_and_named_test_is_there(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"\| `(\w+)` \|$", page.read_text().partition("| its test |")[2], re.MULTILINE):
        assert f"def test_{name}(" in tests
