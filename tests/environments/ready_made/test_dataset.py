import json
import os
import re
import sys
import zipfile

import pytest
import yaml

from distaff.api import _code_in
from distaff.environments import load_with_env_files, resolve_environments
from environments.dataset import DatasetEnv
from environments.ready_made.rewards import chosen_letter
from envlib import DistaffError, ScriptedPolicy
from envlib.config.resume import env_rule
from envlib.storage.changes import compare
from tests.environments.ready_made.support import answering, assert_trained, processed
from tests.manual import blocks
from tests.support import ROOT, finished, group_from, runner_for

REWARDS = """
import signal

import numpy as np

calls = []

def spy(**kwargs):
    calls.append(kwargs)
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # possible only in the main thread
    kwargs["log_metric"]("seen", 7)
    kwargs["log_extra"]("column", [1])
    return np.arange(len(kwargs["completions"]))

async def length(completions, groundTruth):
    return [len(text) + extra for text, extra in zip(completions, groundTruth)]

def after_spy(completions, **kwargs):
    return [len(calls)] * len(completions)

def never(completions, **kwargs):
    return [None] * len(completions)

def first_only(completions, **kwargs):
    return [1.0] + [float("nan")] * (len(completions) - 1)

def short(completions, **kwargs):
    return [1.0]

def texts(completions, **kwargs):
    return ["1"] * len(completions)

def crash(completions, **kwargs):
    return [1 / 0]

def hang(completions, **kwargs):
    while True:
        pass
"""
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "mine.py").write_text(REWARDS)

    def settings(rows, *rewards, **more):
        path = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        specs = [f"{tmp_path}/mine.py{name}" if name.startswith(":") else name for name in rewards]
        return {"data": str(path), "reward": specs, "held_out": 0, "group_size": 2} | more

    return settings


@pytest.fixture(scope="module")
def url(tiny_folder):
    with answering(tiny_folder, lambda message: "abc") as url:
        yield url


@pytest.mark.parametrize(
    ("prompt", "shown"), [("Hi", "abc"), (CHAT, [{"role": "assistant", "content": "abc"}])]
)
async def test_a_function_gets_what_trl_gives_it(files, url, prompt, shown):
    rows = [{"prompt": prompt, "groundTruth": {"Key": 1}}, {"prompt": prompt, "other": 2}]
    runner = await runner_for(DatasetEnv, url, **files(rows, ":spy"))
    groups = [await group_from(runner, ticket, version=None) for ticket in (0, 1)]
    assert [(group.scores, group.metrics["seen"]) for group in groups] == [([0, 1], 7)] * 2
    call = next(call for call in sys.modules["distaff_user_mine"].calls if call["other"] == [None, None])
    assert (call["prompts"], call["completions"]) == ([prompt] * 2, [shown] * 2)
    assert call["groundTruth"] == [{"Key": 1}] * 2
    assert runner.env.tokenizer.decode(call["completion_ids"][0]) == "abc<end>"
    assert call["trainer_state"].global_step == 0
    assert "prompt" not in call


async def test_functions_of_one_file_share_its_variables(files, url):
    group = await group_from(
        await runner_for(DatasetEnv, url, **files([{"prompt": "a"}], ":spy", ":after_spy")), 0
    )
    assert group.metrics["reward/after_spy"] == 1


def test_a_list_of_functions_is_sent_to_the_run():
    env = {"type": "dataset", "reward": ["exact_match", len]}
    assert [(section, key) for section, key, _ in _code_in({"env": env})] == [(env["reward"], 1)]


@pytest.mark.parametrize("timeout", [None, 30])
async def test_functions_are_weighted_and_none_does_not_apply(files, url, tmp_path, timeout):
    rows = [{"prompt": f"q{n}", "groundtruth": 10, "answer": "ABC."} for n in range(20)]
    more = {"shaping": {"weights": {"length": 0.5}}, "held_out": 0.5, "reward_timeout": timeout}
    settings = files(rows, ":length", ":never", ":first_only", "exact_match", **more)
    groups = await processed(DatasetEnv, url, tmp_path / "dump.jsonl", **settings)
    assert [group["scores"] for group in groups] == [[8.5, 7.5]] * 2
    metrics = await (await runner_for(DatasetEnv, url, **settings)).evaluation()
    assert (metrics["reward"], metrics["reward/length"], "reward/never" in metrics) == (8.5, 13, False)


@pytest.mark.parametrize(
    ("name", "scores", "error"),
    [
        ("first_only", [1], "NoReward"),
        ("short", [], "1 rewards for 2"),
        ("texts", [], "returned '1' as a reward"),
        ("crash", [], "ZeroDivisionError"),
        ("hang", [], "TimeoutError"),
    ],
)
async def test_a_failed_function_gives_no_reward(files, url, name, scores, error):
    settings = files([{"prompt": "Hi"}], f":{name}", reward_timeout=0.2 if name == "hang" else None)
    group = await group_from(await runner_for(DatasetEnv, url, **settings), 0)
    assert group.scores == scores
    assert len(group.errors) == 2 - len(scores)
    assert error in group.errors[0]


@pytest.mark.parametrize(
    ("reward", "row", "right", "wrong"),
    [
        (
            "exact_match",
            {"answer": -5},
            ["-5", "<answer>-5.0</answer>", "So the answer is -5."],
            ["5", "-55"],
        ),
        (
            "exact_match",
            {"answer": "3.14"},
            [r"\boxed{3.14}", "<think>2</think>3.14", "[THINK]2[/THINK] 3.14"],
            ["314", "<think>3.14", r"[THINK]\boxed{3.14}"],
        ),
        ("exact_match", {"answer": "So 2 * 500\n#### 1,000"}, ["1000", "**Answer:** 1,000"], ["500", ""]),
        ("exact_match", {"answer": ["New York", "NYC"]}, ["new  york.", "**NYC**"], ["York", "NYC or LA"]),
        ("exact_match", {"answer": "0011"}, ["0011"], ["11"]),
        ("exact_match", {"answer": "4E+02"}, ["400"], ["4"]),
        ("exact_match", {"answer": 0}, ["0"], ["", "1"]),
        (
            "multiple_choice",
            {"answer": "b"},
            ["B", "(b)", "The answer is B.", "B) x"],
            ["A", "B or C", "Bad"],
        ),
        (
            "multiple_choice",
            {"answer": 0, "choices": ["1", "0"]},
            ["A", "1", "A. 1"],
            ["B", "0", "A. 1\nB. 0"],
        ),
        (
            "multiple_choice",
            {"answerKey": "2", "choices": {"text": ["x", "y"], "label": ["1", "2"]}},
            "By",
            "A",
        ),
        (
            "math_verify",
            {"solution": r"\frac{1}{2}"},
            ["It is 0.5", r"\boxed{\frac{2}{4}}"],
            ["2", "no idea"],
        ),
        ("math_verify", {"answer": "x^2+2x+1"}, ["$(x+1)^2$", "<answer>(1+x)^2</answer>"], ["$x^2$"]),
        ("math_verify", {"answer": r"We get $2$, so $\boxed{7}$"}, ["7"], ["2"]),
        ("math_verify", {"answer": 1e-7}, ["$10^{-7}$"], ["1"]),
    ],
)
async def test_the_shipped_rewards(files, reward, row, right, wrong):
    env = (await runner_for(DatasetEnv, **files([{"question": "Q"} | row], reward, text_prompts="chat"))).env
    (task,) = env.tasks("train")
    episodes = [await env.rollout(task, ScriptedPolicy(reply)) for reply in [*right, *wrong]]
    expected = [1] * len(right) + [0] * len(wrong)
    assert [entry.reward for entry in await env.score_group(task, episodes)] == expected
    assert [(await env.grade(task, reply)).reward for reply in [*right, *wrong]] == expected


def test_an_article_is_not_a_choice():
    assert chosen_letter("A dog", {"A": "a cat", "B": "a dog"}) == "B"
    assert chosen_letter("A good question.", {}) is None


async def test_the_prompt_has_the_system_message_the_options_and_any_prefill(files):
    rows = [
        {"prompt": [*CHAT, {"role": "assistant", "content": "It is"}], "choices": ["x", "y"], "answer": "y"}
    ]
    env = (await runner_for(DatasetEnv, **files(rows, "multiple_choice", system_prompt="Be brief."))).env
    await env.rollout(env.tasks("train")[0], policy := ScriptedPolicy("B"))
    assert [turn["content"] for turn in policy.prompts[0]] == ["Be brief.", "Hi\n\nA. x\nB. y", "It is"]


@pytest.mark.parametrize(
    ("text", "prompt"),
    [("Prompt;Topic\nHi;a\n", "Hi"), ("prompt\nHi\n", "Hi"), (f'Rows\n\nprompt,answer\n"{CHAT}",1\n', CHAT)],
)
async def test_a_csv_file_needs_only_a_prompt(files, text, prompt):
    env = (await runner_for(DatasetEnv, **files(text, ":never"))).env
    assert [row.prompt for row in env.tasks("train")] == [prompt]


async def test_no_held_out_prompt_is_trained_on(files, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"prompt": "b"}')
    settings = files([{"prompt": "a"}, {"prompt": " B"}], ":never", eval_data=str(tmp_path / "test.jsonl"))
    env = (await runner_for(DatasetEnv, **settings)).env
    assert [[row.prompt for row in env.tasks(split)] for split in ("train", "eval")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("rows", "reward", "words"),
    [
        ([{"text": "a"}], ":never", "line 1.*env.prompt_column"),
        ("prompt,answer\na,#DIV/0!", "exact_match", "line 2.*missing value"),
        ([{"prompt": 3}], ":never", "must be a text or a list of messages"),
        ([{"prompt": [{"from": "human"}]}], ":never", "message 0 needs a content"),
        ([{"prompt": "a"}], ":length", "takes 'groundTruth', but .* has no such column"),
        ([{"prompt": "a"}], ":absent", "has no function 'absent'"),
        ([{"prompt": "a", "answer": 1}, {"prompt": "b"}], "exact_match", "line 2.*env.answer_column"),
        ([{"prompt": "a", "answer": 2, "choices": ["x", "y"]}], "multiple_choice", "none of the options"),
        ("prompt,answer,choices\na,1,\"['1', '2']\"", "multiple_choice", "could mean A or B"),
    ],
)
async def test_bad_data_is_refused_before_sampling(files, rows, reward, words):
    with pytest.raises(DistaffError, match=words):
        await runner_for(DatasetEnv, **files(rows, reward))


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("{type: dataset, data: x, reward: math_verify}", "math_verify", "math"),
        ("{type: reasoning_gym, task: x}", "reasoning_gym", "reasoning-gym"),
        ("{type: textarena, task: x}", "textarena", "textarena"),
        ("{type: verifiers, task: x}", "verifiers", "verifiers"),
        ("{type: openenv, url: 'http://127.0.0.1:1'}", "websockets", "openenv"),
    ],
)
def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch, env, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "run.yaml").write_text(f"model: m\nenv: {env}")
    with pytest.raises(DistaffError, match=re.escape(f"pip install 'distaff[{extra}]'")):
        for found in resolve_environments(load_with_env_files(str(tmp_path / "run.yaml"), [])).values():
            found.cls(found.config)
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


async def test_a_reward_file_is_found_next_to_the_config_and_counts_as_code(files, tmp_path):
    data = files([{"prompt": "a"}])["data"]

    async def inputs(folder, name="never"):
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(f"import helper_of_mine\n{REWARDS}")
        (folder / "run.yaml").write_text(f"env: {{type: dataset, data: {data}, reward: ['mine.py:{name}']}}")
        (env,) = resolve_environments(load_with_env_files(str(folder / "run.yaml"), [])).values()
        runner = await runner_for(DatasetEnv, data=data, reward=env.config.reward, held_out=0)
        return runner.inputs.of_environment(), env_rule(env.config)

    (tmp_path / "helper_of_mine.py").write_text("")
    before, rule = await inputs(tmp_path)

    async def severities(*args):
        return [change.severity for change in compare(before, (await inputs(*args))[0], rule)]

    assert await severities(tmp_path / "moved") == ["free"]
    assert await severities(tmp_path, "short") == ["refused"]
    (tmp_path / "helper_of_mine.py").write_text("edited = True")
    assert await severities(tmp_path) == ["reported"]


def test_the_readmes_ten_lines_train_from_the_wheel(tmp_path, tiny_folder):
    """The extras' libraries cannot be imported, and the model is a tiny one."""
    assert (
        finished(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)[0] == 0
    )
    site = tmp_path / "site-packages"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    hidden = dict.fromkeys(["math_verify", "reasoning_gym", "textarena", "verifiers", "websockets", "trl"])
    (site / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update({hidden})\nsys.path[:] = [p for p in sys.path if p != {str(ROOT)!r}]"
    )
    for language, block in blocks(ROOT / "README.md"):
        if named := re.match(r"# (rewards\.py|letters\.yaml)\n", block):
            (tmp_path / named[1]).write_text(block)
        elif language == "jsonl":
            (tmp_path / "prompts.jsonl").write_text(block)
    assert len((tmp_path / "letters.yaml").read_text().splitlines()) <= 10
    code = "import distaff.cli as cli; print(cli.__file__); cli.main()"
    brief = [f"--set={item}" for item in (f"model={tiny_folder}", "trainer.steps=1")]
    path = f"PYTHONPATH={site}"
    status, output = finished(
        "env", path, sys.executable, "-P", "-c", code, "run", "letters.yaml", *brief, cwd=tmp_path
    )
    assert status == 0, output
    assert f"{site}{os.sep}distaff" in output
    assert_trained(tmp_path / "runs/letters", 1, "dataset")
    saved = yaml.safe_load((tmp_path / "runs/letters/config.yaml").read_text())
    assert saved["env"][0]["reward"] == [f"{tmp_path}/rewards.py:short_and_right"]
