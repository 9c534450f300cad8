import json
import re

import pytest

from distaff.sft_data import group_of_row
from environments.common.demonstrations import demonstrate
from environments.longproc import LongProc
from environments.memagent import MemAgent
from environments.memagent_tasks import note_taking
from environments.memagent_tasks.prompts import SHORT
from environments.punchline import WORKED_JOKES, Punchline
from envlib import DistaffError, PromptTooLong, ScriptedPolicy, load_tokenizer, read_rows
from envlib.types.episode import NO_LOSS
from tests.support import json_lines, real_data, runner_for, scripted


def hotpot_row(number):
    context = [[f"{title}{number}", [f"{title} one.", f" {title} two."]] for title in "ABCD"]
    facts = [[f"A{number}", 1], [f"C{number}", 0], [f"C{number}", 1], [f"C{number}", 902]]
    return {"question": f"Who is {number}?", "answer": "Ann", "context": context, "supporting_facts": facts}


@pytest.fixture
def hotpot(tmp_path):
    def write(rows=None):
        (tmp_path / "hotpot.json").write_text(json.dumps(rows or [hotpot_row(n) for n in range(10)]))
        return {"data": str(tmp_path / "hotpot.json"), "paragraphs": 5}

    return write


@pytest.fixture
def jokes(tmp_path, tiny_folder):
    posts = [{"title": f"Why {n}?", "selftext": f"Because he had {n} cats.", "score": 99} for n in range(10)]
    (tmp_path / "jokes.json").write_text(json.dumps(posts))
    return {"data": str(tmp_path / "jokes.json"), "reward_model": tiny_folder}


async def replayed(folder, cls, settings, prefill):
    """Run `rollout` with the replies of a demonstration, which must meet exactly the prompts that it has."""
    with scripted(folder, lambda prompt: "") as (url, _):
        env = (await runner_for(cls, url, **settings)).env
        task = env.cached_tasks("train")[0]
        chats = await env.demonstration(task)
        *turns, last = (chat[-1]["content"] for chat in chats)
        assert last.startswith(prefill)
        policy = ScriptedPolicy([*turns, last.removeprefix(prefill)], tokenizer=env.tokenizer)
        episode = await env.rollout(task, policy)
    asked = [[message["content"] for message in chat] for chat in policy.prompts]
    shown = [[message["content"] for message in chat[:-1]] for chat in chats]
    assert asked == [*shown[:-1], shown[-1] + [prefill] * bool(prefill)]
    return episode, [*turns, last]


@pytest.mark.parametrize(("short", "prefill"), [(False, ""), (True, "It is \\boxed{"), (True, "It is ")])
async def test_memagent_notes_the_supporting_facts_and_nothing_else(
    tiny_folder, hotpot, monkeypatch, short, prefill
):
    monkeypatch.setattr(note_taking, "WRONG_NOTES", 0)
    settings = hotpot() | {"short_prompts": short, "answer_prefill": prefill, "held_out": 0}
    episode, (*turns, _) = await replayed(tiny_folder, MemAgent, settings, prefill)
    first, both = filter(None, turns)
    assert (episode.reward, len(turns), both.startswith(f"{first}\n")) == (1, 5, True)
    assert sorted(both.split("\n")) == ["A0: A two.", "C0: C one. C two."]


async def test_a_wrong_note_enters_the_memory_but_is_never_the_trained_reply(hotpot):
    settings = {"short_prompts": True, "paragraphs": 40, "held_out": 0}
    env, mistakes = (await runner_for(MemAgent, **hotpot() | settings)).env, 0
    for number, task in enumerate(env.training):
        chats = await env.demonstration(task)
        memories = [re.search("(?s)Notes: (.*?)(\nQuestion|$)", chat[0]["content"])[1] for chat in chats]
        for index, paragraph in enumerate(task.document.paragraphs()):
            title, reply = paragraph.partition("\n")[0], chats[index][1]["content"]
            before, after = memories[index : index + 2]
            if title in (f"A{number}", f"C{number}"):
                assert reply == after != before
            else:
                assert reply == ""
                assert after in (before, f"{before}\n{title}: {title[0]} one.".removeprefix("none\n"))
                mistakes += after != before
    assert mistakes / (10 * 38) == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("memory_first", [False, True])
def test_a_short_prompt_has_the_question_between_the_chunk_and_the_memory(memory_first):
    lines = SHORT.for_turn("{1}?", "{0}", "{}", memory_first).split("\n")[1:]
    assert lines == ["Text: {0}", "Question: {1}?", "Notes: {}"][:: -1 if memory_first else 1]


async def test_a_paragraph_needs_as_much_of_the_context_as_it_takes(tiny_folder, hotpot):
    rows = [hotpot_row(0), hotpot_row(1)]
    rows[0]["context"][0][1].append("long " * 3000)
    with scripted(tiny_folder, lambda prompt: "") as (url, _):
        settings = {"paragraphs": 2, "held_out": 0, "short_prompts": True, "memory_tokens": 8}
        env = (await runner_for(MemAgent, url, **hotpot(rows) | settings)).env
        await env.preflight()
        assert env.document_budget(env.training[1]) > 0
        with pytest.raises(PromptTooLong):
            env.document_budget(env.training[0])


@pytest.mark.parametrize("task", ["path_traversal", "countdown"])
@pytest.mark.parametrize("answer_only", [False, True])
async def test_longproc_demonstrates_a_right_answer(tiny_folder, task, answer_only):
    prefill = {"path_traversal": "<Route>\n", "countdown": "<Solution>\n"}[task] * answer_only
    episode, _ = await replayed(tiny_folder, LongProc, {"task": task, "answer_only": answer_only}, prefill)
    assert episode.metrics["accuracy"] == 1


@pytest.mark.parametrize("coach", [False, True])
async def test_punchline_restates_the_question_and_keeps_the_punchline_back(tiny_folder, jokes, coach):
    episode, _ = await replayed(
        tiny_folder, Punchline, jokes | {"coach": coach, "held_out": 0}, "<think>" * coach
    )
    assert (episode.answer, episode.metrics["has_punchline"]) == (f"{WORKED_JOKES}\nQuestion: Why 0?", 0)


async def test_the_rows_hold_no_held_out_task_and_train_only_the_last_reply(tiny_folder, jokes, tmp_path):
    runner = await runner_for(Punchline, **jokes | {"coach": True, "held_out": 0.5})
    await demonstrate(runner, None, out := str(tmp_path / "new/rows.jsonl"))
    asked = [row["messages"][-2]["content"] for row in json_lines(tmp_path / "new/rows.jsonl")]
    assert asked == [joke.question for joke in runner.env.training]
    assert 0 < len(asked) < 10
    tokenizer = load_tokenizer(tiny_folder)
    (mask,) = group_of_row(tokenizer, next(read_rows(out, ["messages"])), {}).masks
    trained = tokenizer.decode([token for token in mask if token != NO_LOSS], skip_special_tokens=True)
    assert trained.strip() == f"<think>{WORKED_JOKES}\nQuestion: {asked[0]}</think>"
    with pytest.raises(DistaffError, match="exists"):
        await demonstrate(runner, 1, out)
    await demonstrate(runner, 1, str(tmp_path / "one.jsonl"))
    assert len(json_lines(tmp_path / "one.jsonl")) == 1


async def test_memagent_without_supporting_facts_writes_nothing(tmp_path):
    with pytest.raises(DistaffError, match=r"need raw HotpotQA and env\.paragraphs"):
        await demonstrate(await runner_for(MemAgent), 1, str(tmp_path / "rows.jsonl"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("length", [2, 7, 40])
async def test_a_rebuilt_document_has_its_supporting_paragraphs_once(hotpot, length):
    env = (await runner_for(MemAgent, **hotpot() | {"paragraphs": length})).env
    for number, question in enumerate(env.questions):
        titles = [paragraph.partition("\n")[0] for paragraph in question.document.paragraphs()]
        assert len(titles) == len(set(titles)) == length
        assert {f"A{number}", f"C{number}"} <= set(titles)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"supporting_facts": None}, {}, "a value is needed in supporting_facts"),
        ({"supporting_facts": [["A0"]]}, {}, "supporting_facts must be pairs"),
        ({"supporting_facts": {"title": ["A0"]}}, {}, "supporting_facts must be pairs"),
        ({"supporting_facts": [["Z", 0]]}, {}, "paragraph 'Z' is not in the context"),
        ({"context": "One text."}, {}, "needs raw HotpotQA's paragraphs"),
        ({}, {"paragraphs": 1}, "Ask for 2 or more"),
        ({}, {"paragraphs": 5}, "has 4 distinct paragraphs"),
        ({}, {"chunk_tokens": 64}, "chunk_tokens has no effect"),
        ({}, {"data": None}, "need env.data"),
    ],
)
async def test_documents_that_cannot_be_rebuilt_are_refused(hotpot, change, settings, message):
    with pytest.raises((DistaffError, ValueError), match=message):
        await runner_for(MemAgent, **hotpot([hotpot_row(0) | change]) | {"paragraphs": 3} | settings)


@pytest.mark.parametrize(("name", "count"), [("dev.json", 200), ("dev_columnar.jsonl", 100)])
async def test_real_supporting_facts_hold_the_answer(name, count):
    env = (await runner_for(MemAgent, data=str(real_data(f"hotpotqa/{name}")), paragraphs=4)).env
    assert [len(question.document.facts) for question in env.questions] == [2] * count
    for question in env.questions:
        facts = " ".join(question.document.facts.values()).replace("\xa0", " ")
        assert question.answers[0] in facts or question.answers[0] in ("yes", "no")
