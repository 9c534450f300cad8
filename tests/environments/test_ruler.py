"""Long documents: `build` and `ruler`."""

import json
import re
import sys

import pytest

from tests.support import MEMAGENT, finished, json_lines, scripted, stdout_of


@pytest.fixture
def raw(tmp_path):
    """Ten questions with three paragraphs each, one of which they all share: 21 distinct ones."""
    rows = [
        {
            "question": f"Q{n}?",
            "answer": f"A{n} Z",
            "context": [[f"a{n}", ["x"]], [f"b{n}", ["y"]], ["all", ["z"]]],
        }
        for n in range(10)
    ]
    (tmp_path / "raw.json").write_text(json.dumps(rows))
    return tmp_path / "raw.json"


def test_a_document_has_its_own_paragraphs_and_no_repeat(raw):
    stdout_of(MEMAGENT, "build", "--env.data", raw, "--documents", 3, 8, 21, "--questions", 6, cwd=raw.parent)
    for length in (3, 8, 21):
        rows = json.loads((raw.parent / f"eval_{length}.json").read_text())
        assert [(row["input"], row["num_docs"]) for row in rows] == [(f"Q{n}?", length) for n in range(6)]
        for n, row in enumerate(rows):
            numbers, titles = zip(*re.findall(r"Document (\d+):\n(\w+)\n", row["context"]), strict=True)
            assert (list(map(int, numbers)), len(set(titles))) == (list(range(1, length + 1)), length)
            assert {f"a{n}", f"b{n}", "all"} <= set(titles)
    assert len({row["context"].index("all") for row in rows}) > 1


@pytest.mark.parametrize("command", ["build", "ruler"])
@pytest.mark.parametrize(
    ("length", "message"), [(22, "21 distinct paragraphs"), (2, "row 0: the question has 3")]
)
def test_an_impossible_length_is_refused_before_anything_is_written(raw, command, length, message):
    flags = ["--env.data", raw, "--documents", 5, length]
    status, output = finished(sys.executable, MEMAGENT, command, *flags, cwd=raw.parent)
    assert (status, output.count("\n"), message in output) == (1, 1, True), output
    assert list(raw.parent.iterdir()) == [raw]


@pytest.mark.parametrize("built", [False, True])
def test_ruler_prints_a_table_saves_predictions_and_resumes(raw, tiny_folder, built):
    def reply(prompt):
        number = int(re.search(r"Q(\d)", prompt)[1])
        return (
            f"\\boxed{{A{number} Z}}" if number == 0 else f"\\boxed{{A{number}}}" if number == 1 else "none"
        )

    if built:
        stdout_of(MEMAGENT, "build", "--env.data", raw, "--documents", 5, 20, cwd=raw.parent)
    flags = ["--env.data", raw.parent if built else raw, "--documents", 5, 20, "--questions", 4, "--baseline"]
    flags += ["--env.chunk_tokens", 50, "--env.max_chunks", 1]
    with scripted(tiny_folder, reply) as (url, requests):
        lines = stdout_of(MEMAGENT, "ruler", "--openai.base_url", url, *flags, cwd=raw.parent)
        saved = raw.parent / "runs/ruler/whole_context_20.jsonl"
        assert {line["answer"] for line in json_lines(saved)} == {"A0 Z", "A1", None}
        saved.write_bytes(saved.read_bytes()[:-9])
        requests.clear()
        assert stdout_of(MEMAGENT, "ruler", "--openai.base_url", url, *flags, cwd=raw.parent)[:5] == lines[:5]
        assert len(requests) == 1
    assert [line.split() for line in lines[1:5]] == [
        [method, length, "4", "0", "25.00", "50.00", "41.67", "25.00", "0.00"]
        for method in ("memory", "whole_context")
        for length in ("5", "20")
    ]
    assert json.loads(lines[-1])["memory"]["20"]["sub_em"] == 0.5
