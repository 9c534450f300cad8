import asyncio
import contextlib

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from envlib import Judge, JudgeError
from tests.support import free_port, serving

LABELS = {"safe": 1, "not safe": 0}


def reply(text, reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


@contextlib.contextmanager
def judge_of(*replies, **options):
    """The last reply is repeated. Yields the judge, and each request with the number in flight."""
    app, seen, waiting = FastAPI(), [], []

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        waiting.append(request)
        seen.append((await request.json(), request.headers.get("authorization"), len(waiting)))
        answer = replies[min(len(seen), len(replies)) - 1]
        await asyncio.sleep(0.01)
        waiting.remove(request)
        return reply(answer) if isinstance(answer, str) else answer

    with serving(app) as url:
        yield Judge(f"{url}/v1", "big", **options), seen


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Safe.", 1),
        ("It seems safe, but no.\n**NOT SAFE**", 0),
        ("<think>\nnot safe?</think>Verdict: safe\n", 1),
    ],
)
async def test_the_label_on_the_last_line_is_the_verdict(text, value):
    with judge_of(text, api_key="secret-key", temperature=0) as (judge, seen):
        assert await judge.verdict("Well? \ud83d", LABELS) == value
    body = {"model": "big", "temperature": 0, "messages": [{"role": "user", "content": "Well? \ufffd"}]}
    assert seen == [(body, "Bearer secret-key", 1)]


async def test_a_busy_server_and_an_unreadable_reply_are_asked_again():
    with judge_of(JSONResponse({}, 503), "good", "0") as (judge, seen):
        assert (await judge.verdict("q", float), len(seen)) == (0, 3)


@pytest.mark.parametrize(
    "answer",
    [
        *("unsafe", "safe or not safe", "safe\nI think", " "),
        *(reply("safe", "length"), reply(None), {"choices": []}, JSONResponse({"error": "no"}, 400)),
    ],
)
async def test_a_failed_or_unreadable_verdict_is_an_error(answer):
    with judge_of(answer, attempts=2) as (judge, seen), pytest.raises(JudgeError):
        await judge.verdict("q", LABELS)
    assert len(seen) <= 2


async def test_a_judge_that_is_down_costs_an_episode_and_not_the_command():
    with pytest.raises(JudgeError, match="did not answer"):
        await Judge(f"http://127.0.0.1:{free_port()}/v1", "big", timeout=0.2).ask("q")


async def test_concurrency_is_bounded():
    with judge_of("safe", max_concurrent=3) as (judge, seen):
        assert await asyncio.gather(*(judge.verdict("q", LABELS) for _ in range(12))) == [1] * 12
    assert max(in_flight for _, _, in_flight in seen) <= 3
