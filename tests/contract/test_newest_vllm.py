"""The client and the trainer against a server that answers as vLLM 0.36 does by its source."""

import asyncio
import re

import httpx
import pytest

from envlib.runtime.errors import DistaffError
from tests.servers import NewestVllm, client_for, disturb, proxy, publishing, stock_logprobs
from tests.support import embedded, save_tiny, tiny_tokenizer, wait_until

PROMPT = [5, 6]
NEVER = [f"<never {number}>" for number in range(6)]


def sampled(client, max_tokens, **options):
    return client.generate(PROMPT, max_tokens=max_tokens, **{"temperature": 1, "seed": 0} | options)


@pytest.mark.parametrize("trainer", [{}, {"lora_rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("settings", [{}, {"partial_rollouts": False}, {"inference": {"colocate": True}}])
async def test_a_weight_update_and_its_probe_work(
    inference_url, tiny_folder, tmp_path, caplog, trainer, settings
):
    newest = NewestVllm()
    with proxy(inference_url, newest) as url:
        model, publisher = publishing([url], tiny_folder, tmp_path, trainer=trainer, **settings)
        publisher.publish(0)
        with publisher.servers_asleep():
            disturb(model)
        assert publisher.publish(1)["inference/probe_gap"] < 1e-4
        completion = await sampled(client_for(url), 8, version=1)
    assert completion.logprobs == pytest.approx(
        stock_logprobs(model, PROMPT, completion.token_ids, 1), abs=1e-4
    )
    assert (newest.rejected, "vLLM" in caplog.text) == ([], False)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_completion_waits_out_a_pause_that_refuses_it(inference_url, streamed):
    newest = NewestVllm()
    with proxy(inference_url, newest) as url:
        client, length = client_for(url), 40 if streamed else 8
        expected = await sampled(client, length)
        httpx.post(f"{url}/pause")
        completion = asyncio.create_task(sampled(client, length))
        await asyncio.to_thread(wait_until, lambda: len(newest.rejected) > 4 or completion.done())
        httpx.post(f"{url}/resume")
        assert (await completion).token_ids == expected.token_ids
    assert {body["stream"] for body in newest.rejected} == {streamed}


def test_a_weight_update_for_atropos_environments_refuses_no_request(inference_url, tiny_folder, tmp_path):
    newest, refusing = NewestVllm(), []

    async def meddle(path, body, forward):
        refusing.append(newest.rejecting)
        return await newest(path, body, forward)

    with proxy(inference_url, meddle) as url:
        publisher = publishing([url], tiny_folder, tmp_path)[1]
        publisher.may_abort = False
        publisher.publish(0)
    assert set(refusing) == {False}


async def test_stop_strings_beyond_its_limit_give_the_same_completion(inference_url, monkeypatch):
    monkeypatch.setattr("envlib.clients.inference.CHECK_EVERY", 16)
    newest, direct, tokenizer = NewestVllm(), client_for(inference_url), tiny_tokenizer()
    whole = await sampled(direct, 48, temperature=0)
    texts = [tokenizer.decode(whole.token_ids[:count]) for count in (8, 40)]
    early, late = [text.rstrip("\ufffd") for text in texts]  # a server reads only whole characters
    with proxy(inference_url, newest) as url:
        client = client_for(url)
        for stop, budget in [([early], 12), ([early], 48), ([late], 48), ([], 48), ([], 32)]:
            newest.requests.clear()
            actual, expected_result = [
                await sampled(source, budget, temperature=0, stop=NEVER + stop) for source in (client, direct)
            ]
            assert (actual.token_ids, actual.text) == (expected_result.token_ids, expected_result.text)
            assert actual.finish_reason == expected_result.finish_reason == ("stop" if stop else "length")
            assert (len(newest.requests) > 1) == (budget > 16 and stop != [early])
            assert sum(body["max_tokens"] for body in newest.requests) < len(actual.token_ids) + 16
        ask = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 30, "split": "eval"}
        text = (await direct.chat_completion(**ask)).choices[0].message.content
        stop = [*NEVER, re.findall("[!-~]", text[2:])[0]]
        actual, expected_result = [
            (await source.chat_completion(stop=stop, **ask)).choices[0] for source in (client, direct)
        ]
        assert (actual.message.content, actual.finish_reason) == (expected_result.message.content, "stop")


@pytest.mark.parametrize(
    ("config", "fix"),
    [
        ({}, "Start it with --enable-return-routed-experts"),
        (
            {"aux_output_config": {}, "model_config": {"enable_return_routed_experts": False}},
            "routed-experts",
        ),
        ({"watermark_config": {"algorithm": "any"}}, "no --watermark-config"),
        ({"version": "0.29.0"}, r"has vLLM 0\.29\.0, but Distaff needs vLLM 0\.30 to 0\.36"),
    ],
)
def test_a_misconfigured_one_is_refused_before_it_is_touched(tmp_path, config, fix):
    newest, paths, folder = NewestVllm(**config), [], save_tiny(tmp_path / "moe", "mixtral")

    async def meddle(path, body, forward):
        paths.append(path)
        return await newest(path, body, forward)

    with embedded(folder) as inner, proxy(inner, meddle) as url, pytest.raises(DistaffError, match=fix):
        publishing([url], folder, tmp_path, trainer={"routing_replay": True})[1].publish(0)
    assert "/pause" not in paths


@pytest.mark.parametrize("version", ["0.37.0rc1", "1.0.0", "0.1.dev7+gabc"])
def test_a_newer_or_unknown_version_works_with_a_warning(
    inference_url, tiny_folder, tmp_path, caplog, version
):
    with proxy(inference_url, NewestVllm(version)) as url:
        publishing([url], tiny_folder, tmp_path)[1].publish(0)
    assert f"has vLLM {version}. Distaff supports vLLM 0.30 to 0.36" in caplog.text
