import json
import sys

import pytest

from envlib import ScoredDataGroup
from envlib.page import write_page
from envlib.pretrained import encode
from tests.support import MEMAGENT, TOY, finished, json_lines, tiny_tokenizer


def test_process_writes_scored_groups_with_no_api_or_trainer(inference_url, tmp_path):
    earlier = tmp_path / "groups.jsonl"
    earlier.write_text("an earlier dump")
    flags = ["--env.total_steps", 3, "--env.group_size=2", "--env.data_path_to_save_groups", earlier]
    status, output = finished(sys.executable, MEMAGENT, "process", "--openai.base_url", inference_url, *flags)
    assert status == 0, output
    groups = [ScoredDataGroup(**line) for line in json_lines(tmp_path / "groups_1.jsonl")]
    assert [(group.key, group.episodes) for group in groups] == [(key, [0, 0, 0, 1, 1, 1]) for key in "012"]
    assert "password" in (tmp_path / "groups_1.html").read_text()
    assert earlier.read_text() == "an earlier dump"


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [("some_long", 0, "PromptTooLong."), ("crash", 1, "error: 32 tasks in a row gave no episode")],
)
def test_process_counts_tasks_that_fail(inference_url, tmp_path, fault, status, message):
    flags = ["--openai.base_url", inference_url, "--env.fault", fault, "--env.group_size", 2]
    found, output = finished(sys.executable, TOY, "process", *flags, cwd=tmp_path)
    assert (found, message in output) == (status, True), output


def test_evaluate_ends_with_one_line_of_json(inference_url, tmp_path):
    (tmp_path / "run.yaml").write_text(f"env: {{eval_tasks: 9}}\nopenai: {{base_url: '{inference_url}/v1'}}")
    status, output = finished(
        sys.executable, TOY, "evaluate", "--config", tmp_path / "run.yaml", "--env.eval_tasks", 5
    )
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]).items() >= {"tasks": 5, "errors": 0}.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env.groupsize", "4"], "did you mean 'env.group_size'"),
        (["--env.data", "nowhere/dev.json"], "no data file or folder 'nowhere/dev.json'"),
        (["--config", "nowhere.yaml"], "no config file or recipe 'nowhere.yaml'"),
        (["--openai.base_url", "localhost"], "must look like http://HOST:PORT"),
    ],
)
def test_bad_input_gets_one_line(flags, message):
    status, output = finished(sys.executable, MEMAGENT, "serve", *flags)
    assert (status, output.count("\n")) == (1, 1), output
    assert message in output


def test_a_models_text_stays_text_on_the_page(tmp_path):
    tokenizer, attack = tiny_tokenizer(), "<script>alert(1)</script>"
    ids = encode(tokenizer, attack)
    group = ScoredDataGroup(tokens=[ids + ids], masks=[[-100] * len(ids) + ids], scores=[1], errors=[attack])
    write_page(tmp_path / "page.html", attack, [group], 1, tokenizer)
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert "<mark>&lt;script&gt;" in page
