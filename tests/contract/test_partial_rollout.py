"""With unchanged weights, a greedy completion that is aborted anywhere equals one that is not."""

import asyncio
import itertools
import random
import string

import numpy as np
import pytest
from fastapi.responses import JSONResponse, StreamingResponse

from envlib.runtime.pretrained import encode
from tests.servers import client_for, proxy, publishing, returns_routes
from tests.support import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
IN_THE_PROMPT = "</answer>"


def prompt_of(rng, length):
    return encode(
        TOKENIZER, "".join(rng.choices(string.ascii_letters, k=length)) + IN_THE_PROMPT + rng.choice("abc")
    )


def greedy(client, prompt, max_tokens, stop=()):
    return client.generate(prompt, max_tokens=max_tokens, temperature=0, seed=0, stop=stop, version=0)


def assert_same(cut, uninterrupted):
    assert (cut.token_ids, cut.finish_reason) == (uninterrupted.token_ids, uninterrupted.finish_reason)
    assert cut.text.replace("\ufffd", "") == uninterrupted.text.replace(
        "\ufffd", ""
    )  # servers differ on broken bytes
    assert cut.logprobs == pytest.approx(uninterrupted.logprobs, abs=1e-4)
    assert (cut.routes is None and uninterrupted.routes is None) or np.array_equal(
        cut.routes, uninterrupted.routes
    )


def straddling_stop(reply):
    """Text that first appears across two of the sampled tokens, and how many tokens come before that seam."""
    texts = [TOKENIZER.decode(reply.token_ids[:n]) for n in range(len(reply.token_ids))]
    for seam, (before, after) in list(enumerate(itertools.pairwise(texts)))[3:]:
        stop = after[len(before) - 1 : len(before) + 1]
        if len(stop) == 2 and stop.isascii() and stop not in before and not after.endswith("\ufffd"):
            return stop, seam
    return None, None


def aborter(rng, lengths, seen):
    """Ends each request after the next of `lengths` tokens, in one of the ways that a real one can end."""

    async def cut(path, body, forward):
        if path != "/v1/completions":
            return None
        count = next(lengths)
        if count == 0:
            seen.add(way := rng.choice(["empty", "503"]))
            empty = {"text": "", "token_ids": [], "logprobs": None, "finish_reason": "abort"}
            return {"choices": [empty]} if way == "empty" else JSONResponse({}, 503)
        if count >= body["max_tokens"]:
            return None
        reply = await forward(body | {"max_tokens": count})
        if not body["stream"] or rng.random() < 0.5:
            seen.add("abort")
            return type(reply)(
                200,
                headers={"content-type": reply.headers["content-type"]},
                text=reply.text.replace('"length"', '"abort"'),
            )
        seen.add("death")

        async def dying():
            yield reply.text.replace('"length"', "null").removesuffix("data: [DONE]\n\n") + 'data: {"choi'
            raise ConnectionError

        return StreamingResponse(dying(), media_type="text/event-stream")

    return cut


@pytest.mark.parametrize("server", ["dense", "granite"])
async def test_aborts_at_random_points_change_nothing(backend, server, request, monkeypatch):
    monkeypatch.setattr("envlib.clients.pool.NEW_VERSION_SECONDS", 0)  # no weight update follows
    served, rng, seen, plan = request.getfixturevalue(server), random.Random(0), set(), []
    lengths = iter(lambda: plan.pop(0) if plan else rng.choice([0, 1, 2, 5, 11, 23]), None)
    direct, straddled, routed = client_for(served.url), 0, server == "granite" and returns_routes(backend)
    with proxy(served.url, aborter(rng, lengths, seen)) as url:
        client = client_for(url)
        for _ in range(5):
            prompt = prompt_of(rng, rng.choice([3, 140]))
            uninterrupted = await greedy(direct, prompt, 70)
            assert (uninterrupted.routes is not None) == routed
            assert_same(await greedy(client, prompt, 70, [IN_THE_PROMPT]), uninterrupted)
            stop, seam = straddling_stop(uninterrupted)
            if stop:
                stopped, straddled = await greedy(direct, prompt, 70, [stop]), straddled + 1
                assert (len(stopped.token_ids), stopped.finish_reason) == (seam + 1, "stop")
                plan[:] = [seam, 0, 9]
                assert_same(await greedy(client, prompt, 70, [stop]), stopped)
    assert straddled
    assert seen == {"empty", "503", "abort"} | (set() if routed else {"death"})


async def test_any_number_of_stop_strings_works_whatever_the_servers_limit(dense, granite):
    """The launcher lifts vLLM's limit of four. `granite` keeps it, as a vLLM that a user has started does."""
    prompt = prompt_of(random.Random(2), 9)
    for served in (dense, granite):
        client = client_for(served.url)
        stop, _ = straddling_stop(await greedy(client, prompt, 70))
        stops = [*(f"<never {number}>" for number in range(6)), stop]
        assert_same(await greedy(client, prompt, 70, stops), await greedy(client, prompt, 70, [stop]))
        ask = {"prompt": prompt, "max_tokens": 70, "split": "eval"}
        many, one = [(await client.completion(stop=given, **ask)).choices[0] for given in (stops, [stop])]
        assert (many.text, many.finish_reason) == (one.text, "stop")


@pytest.mark.parametrize("server", ["dense", "granite"])
async def test_real_weight_updates_to_the_same_weights_change_nothing(backend, server, request, tmp_path):
    served = request.getfixturevalue(server)
    publisher = publishing([served.url], served.folder, tmp_path)[1]
    publisher.publish(0)
    client, rng = client_for(served.url), random.Random(1)
    prompts = [prompt_of(rng, 9) for _ in range(4)]
    uninterrupted = await asyncio.gather(*(greedy(client, prompt, 500) for prompt in prompts))
    completions = asyncio.gather(*(greedy(client, prompt, 500) for prompt in prompts))
    for version in range(1, 6):
        await asyncio.wait([completions], timeout=rng.uniform(0.1, 0.3))
        await asyncio.to_thread(publisher.publish, version)
    for pair in zip(await completions, uninterrupted, strict=True):
        assert_same(*pair)
    assert any(len(set(reply.versions)) > 1 for reply in completions.result())
