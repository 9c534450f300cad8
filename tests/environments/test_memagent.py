import json
from types import SimpleNamespace

import pytest

from environments.memagent import MemAgent, MemAgentConfig
from environments.memory.grading import grade, last_boxed
from environments.memory.needles import PASSWORDS, generate_needles, grade_needle
from environments.memory.questions import Question, read_questions, split_questions
from envlib import DistaffError
from envlib.pretrained import encode
from tests.support import json_lines, real_data, tiny_tokenizer

RAW = {"question": "Who?", "answer": "Ann", "context": [["T", ["One.", " Two."]], ["U", ["Three."]]]}
DOCUMENT = "Document 1:\nT\nOne. Two.\n\nDocument 2:\nU\nThree."
TASK = Question(0, "Who {0}?", ("Ann Lee",), ("first", "second", "third"))


class Scripted:
    def __init__(self, *replies, training=True):
        self.replies, self.training, self.prompts = iter(replies), training, []

    async def chat(self, prompt, **options):
        self.prompts.append(prompt)
        return SimpleNamespace(text=next(self.replies))


async def memagent(tmp_path, **settings):
    (tmp_path / "rows.json").write_text(json.dumps([RAW | {"question": f"Who {n}?"} for n in range(10)]))
    env = MemAgent(MemAgentConfig(data=str(tmp_path / "rows.json"), **settings))
    env.tokenizer = tiny_tokenizer()
    await env.setup()
    return env


@pytest.mark.parametrize("memory_first", [False, True])
async def test_the_memory_loop(tmp_path, memory_first):
    policy = Scripted(" kept {x} ", "", "last", r"\boxed{ann lee}")
    episode = await (await memagent(tmp_path, memory_first=memory_first)).rollout(TASK, policy)
    _, second, third, final = policy.prompts
    assert "<notes>\nkept {x}\n</notes>" in third  # an empty reply leaves the memory
    assert (second.index("kept") < second.index("second")) == memory_first
    assert [word in final for word in ("Who {0}?", "last", "kept", "third")] == [True, True, False, False]
    assert episode.reward == 1


async def test_a_blanked_memory_reaches_no_prompt(tmp_path):
    policy = Scripted("secret", "secret", "secret", "")
    await (await memagent(tmp_path, blank_memory=True)).rollout(TASK, policy)
    assert not any("secret" in prompt for prompt in policy.prompts)


@pytest.mark.parametrize(("training", "calls", "reward", "cut"), [(True, 3, 2 / 3, 1), (False, 4, 0, 0)])
async def test_evaluation_is_unshaped_and_reads_the_whole_document(tmp_path, training, calls, reward, cut):
    policy = Scripted(*["Ann}"] * 4, training=training)
    env = await memagent(tmp_path, max_chunks=2, train_reward="f1", answer_prefill="\\boxed{")
    episode = await env.rollout(TASK, policy)
    assert (len(policy.prompts), episode.reward, episode.metrics["cut"]) == (
        calls,
        pytest.approx(reward),
        cut,
    )


async def test_chunks_have_equal_lengths_and_lose_no_character(tmp_path):
    env, wide = await memagent(tmp_path, chunk_tokens=7), "日本語 café 🙂 " * 9
    assert "".join(env.chunks(wide)) == wide
    assert [len(encode(env.tokenizer, chunk)) for chunk in env.chunks("X" * 17)] == [7, 7, 3]


async def test_no_held_out_question_is_trained_on(tmp_path):
    env = await memagent(tmp_path)
    assert (len(env.tasks("train")), len(env.tasks("eval"))) == (8, 2)
    questions = env.tasks("train") + env.tasks("eval")
    assert set(split_questions(questions[::-1] * 2, 0.2)[1]) == set(env.tasks("eval"))
    (tmp_path / "held.json").write_text(json.dumps(RAW | {"question": "who 3? "}))
    assert len((await memagent(tmp_path, eval_data=str(tmp_path / "held.json"))).tasks("train")) == 9


def test_a_needle_is_in_one_chunk_and_nowhere_else():
    train, held_out = generate_needles("train", 500, 2), generate_needles("eval", 100, 2)
    assert not {task.text for task in train} & {task.text for task in held_out}
    assert len(set(PASSWORDS)) == 40
    places = [[grade_needle(text, task.answers[0]) for text in (task.text, *task.document)] for task in train]
    assert sorted(set(map(tuple, places))) == [(0, 0, 1), (0, 1, 0)]


@pytest.mark.parametrize(("reply", "reward"), [('is "Apple".', 1), ("pineapple", 0), ("apple or tiger", 0)])
def test_the_needles_reward(reply, reward):
    assert grade_needle(reply, "apple") == reward


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{a} then \boxed {B{c}}", "B{c}"),
        (r"$\boxed 12$ so", "12"),
        (r"\boxed{open", None),
        (r"\fbox{x}", None),
        (r"\boxed{early}" + "." * 300, None),
    ],
)
def test_the_last_box(reply, answer):
    assert last_boxed(reply) == answer


def test_an_answer_with_a_detached_accent_can_be_matched(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(RAW | {"answer": "Cafe\u0301"}))
    assert grade("\\boxed{caf\u00e9}", read_questions(str(tmp_path))[0].answers)[0] == 1


def test_every_gold_answer_counts():
    assert grade(r"\boxed{NYC}", ["New York", "nyc"])[0] == 1


@pytest.mark.parametrize(
    ("scores", "data"),
    [("", "dev.json"), ("_eval", "eval_50.json"), ("_parquet", "train.parquet"), ("_jsonl", "train.jsonl")],
)
def test_scores_equal_the_reference_ones(scores, data):
    questions = {question.id: question for question in read_questions(str(real_data(f"hotpotqa/{data}")))}
    cases = json_lines(real_data(f"oracle/memagent{scores}.jsonl"))
    assert cases
    for case in cases:
        reward, metrics = grade(case["output"], questions[case["id"]].answers)
        assert (reward, metrics) == (case["reward"], pytest.approx(case["metrics"], abs=1e-6)), case


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([RAW], indent=2).encode("utf-16"),
        ("\r\n" + json.dumps(RAW) + "\r\n\r\n").encode("utf-8-sig"),
        json.dumps({key.upper(): value for key, value in RAW.items()}).encode(),
        json.dumps(
            RAW | {"context": {"title": ["T", "U"], "sentences": [["One.", " Two."], ["Three."]]}}
        ).encode(),
        json.dumps({"input": "Who?", "answers": ["Ann"], "context": DOCUMENT}).encode(),
        json.dumps({"prompt": "Who?", "label": "Ann", "metadata": {"context": DOCUMENT}}).encode(),
    ],
)
def test_every_layout_reads_alike(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert read_questions(str(tmp_path)) == [Question(0, "Who?", ("Ann",), DOCUMENT)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            json.dumps(RAW) + "\n\n" + json.dumps(RAW | {"answer": " "}),
            "a.jsonl, line 3: a value is needed",
        ),
        ("a.json", json.dumps([RAW, RAW | {"context": [["T"]]}]), "a.json, row 1: context must be"),
        ("a.jsonl", json.dumps(RAW) + '\n{"question": ', "line 2, column 14: not valid JSON"),
        ("a.json", "[1]", "row 0: a row must be an object"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", "", "holds no rows"),
        ("a.parquet", "text", "not a readable parquet file"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DistaffError, match=message):
        read_questions(str(tmp_path / name))
