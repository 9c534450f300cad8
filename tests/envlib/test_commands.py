import json
import sys

import pytest

from environments.memagent_tasks.needles import Needles
from envlib import DistaffError, ScoredDataGroup
from envlib.commands.page import write_page
from envlib.runtime.pretrained import encode
from envlib.storage.journal import NEWEST_LINE_FORMAT, open_journal
from tests.support import MEMAGENT, TOY, finished, json_lines, scripted, stdout_of, tiny_tokenizer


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


def test_process_resumes_to_the_same_dump(inference_url, tmp_path):
    def process(name, *flags):
        stdout_of(
            TOY,
            "process",
            "--openai.base_url",
            inference_url,
            "--env.data_path_to_save_groups",
            tmp_path / name,
            *flags,
        )
        return [(group["key"], group["tokens"]) for group in json_lines(tmp_path / name)]

    whole = process("whole.jsonl")
    process("cut.jsonl", "--env.total_steps", 3)
    (tmp_path / "cut.jsonl").write_bytes((tmp_path / "cut.jsonl").read_bytes()[:-50])
    assert process("cut.jsonl") == whole
    assert process("cut.jsonl", "--env.temperature", 1, "--env.total_steps", 5) == whole
    assert len(json_lines(tmp_path / "cut_1.jsonl")) == 5


def test_a_journal_has_one_writer_and_refuses_a_newer_format(tmp_path):
    with open_journal(tmp_path / "a.jsonl", {}) as journal:
        journal.add({"format": NEWEST_LINE_FORMAT + 1})
        with pytest.raises(DistaffError, match="another command"), open_journal(tmp_path / "a.jsonl", {}):
            pass
        with pytest.raises(DistaffError, match=f"format {NEWEST_LINE_FORMAT + 1}"):
            list(journal.entries())


@pytest.mark.parametrize(
    ("fault", "status", "messages"),
    [
        ("some_long", 0, ["PromptTooLong."]),
        ("crash", 1, ["Traceback", "error: 32 of 32 recent episodes of toy failed (32 KeyError)"]),
        ("flat", 0, ["16 groups in a row of toy had no variance", "20/20"]),
    ],
)
def test_process_reports_tasks_that_fail_or_teach_nothing(inference_url, tmp_path, fault, status, messages):
    flags = ["--openai.base_url", inference_url, "--env.fault", fault, "--env.group_size", 2]
    flags += ["--env.total_steps", 20, "--env.max_error_share", 0.8]
    exit_status, output = finished(sys.executable, TOY, "process", *flags, cwd=tmp_path)
    assert (exit_status, [message for message in messages if message not in output]) == (status, []), output


def test_evaluate_saves_predictions_that_it_resumes_from_and_score_reads(tiny_folder, tmp_path):
    saved = tmp_path / "predictions.jsonl"
    word = Needles("eval", 1, 2)[0].answers[0].upper()
    with scripted(tiny_folder, lambda prompt: f" {word}") as (url, requests):
        for count in (30, 40):
            flags = ["--predictions", saved, "--env.eval_tasks", count, "--env.answer_tokens", 16]
            metrics = json.loads(stdout_of(MEMAGENT, "evaluate", "--openai.base_url", url, *flags)[-1])
    assert (len(requests), metrics["tasks"]) == (40 * 3, 40)
    scores = [json.loads(line) for line in stdout_of(MEMAGENT, "score", *flags)]
    assert [line["reward"] for line in scores] == [line["reward"] for line in json_lines(saved)]
    assert metrics["reward"] == sum(line["reward"] for line in scores) / 40 > 0
    variance = sum((line["reward"] - metrics["reward"]) ** 2 for line in scores) / 39
    assert metrics["reward_stderr"] == pytest.approx((variance / 40) ** 0.5)
    assert json_lines(saved)[0]["output"] == f"The answer is {word}"


def test_score_answers_every_row_in_order(tmp_path):
    (tmp_path / "data.csv").write_text("id,question,answer,context\n7,Who?,Ann,x\nb,Q,A,x\nb,R,A,x\n")
    rows = [
        {"id": 7, "output": "\\boxed{ann}"},
        {"id": 8, "output": ""},
        {"id": "7"},
        {"id": "b", "output": ""},
    ]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"id": "7", "output": ""}])))
    lines = stdout_of(
        MEMAGENT, "score", "--predictions", "given.jsonl", "--env.data", "data.csv", cwd=tmp_path
    )
    assert [(line["id"], line.get("reward", line.get("error"))) for line in map(json.loads, lines)] == [
        (7, 1),
        (8, "BadRow: given.jsonl, line 2: no tasks have the id 8"),
        ("7", "BadRow: given.jsonl, line 3: output must be text, but is None"),
        ("b", "BadRow: given.jsonl, line 4: 2 tasks have the id 'b'"),
        ("7", 0),
    ]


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
