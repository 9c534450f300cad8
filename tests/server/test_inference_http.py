"""The embedded server through the official client, and through the trainer's swap."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from envlib.transport import Refused, inference_server
from tests.support import VOCAB, plain_logprobs, tiny_model, wait_until
from trainer.publisher import swap_weights

CHAT = [{"role": "user", "content": "the quick fox"}]
IDS = {"return_token_ids": True, "return_weight_versions": True, "ignore_eos": True}


@pytest.fixture
def client(inference_url):
    with openai.OpenAI(base_url=f"{inference_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def gap(client, name, model):
    reply = client.completions.create(
        model=name, prompt=[5, 6, 7], temperature=0.7, logprobs=0, extra_body=IDS
    )
    choice = reply.choices[0]
    expected = plain_logprobs(model, [5, 6, 7], choice.token_ids, 0.7)
    return (torch.tensor(choice.logprobs.token_logprobs) - expected).abs().mean(), choice.weight_versions


def test_the_model_is_listed(client, inference_url, tiny_folder):
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [(tiny_folder, 1024)]
    assert httpx.get(f"{inference_url}/health").status_code == 200


def test_choices_come_in_prompt_major_order_with_consecutive_seeds(client, tiny_folder):
    ask = {"model": tiny_folder, "max_tokens": 5, "logprobs": 2, "extra_body": IDS}
    reply = client.completions.create(prompt=[[5, 6], [7]], n=2, seed=10, **ask)
    assert [(c.index, c.prompt_token_ids) for c in reply.choices] == [
        (0, [5, 6]),
        (1, [5, 6]),
        (2, [7]),
        (3, [7]),
    ]
    assert (
        reply.choices[3].token_ids
        == client.completions.create(prompt=[7], seed=11, **ask).choices[0].token_ids
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)
    assert len(reply.choices[0].logprobs.top_logprobs) == len(reply.choices[0].logprobs.text_offset) == 5


def test_a_chat_equals_a_completion_of_its_rendered_prompt(client, tiny_folder):
    ask = {"model": tiny_folder, "max_tokens": 9, "seed": 3, "extra_body": IDS}
    chat = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **ask)
    text = client.completions.create(
        prompt="<start>user\nthe quick fox<end><start>assistant\n", logprobs=0, **ask
    )
    ours, theirs = chat.choices[0], text.choices[0]
    assert (chat.prompt_token_ids, ours.token_ids) == (theirs.prompt_token_ids, theirs.token_ids)
    assert (ours.message.content, ours.finish_reason) == (theirs.text, "length")
    assert [t.logprob for t in ours.logprobs.content] == pytest.approx(
        theirs.logprobs.token_logprobs, abs=1e-4
    )
    assert len(ours.logprobs.content[0].top_logprobs) == 2


@pytest.mark.parametrize(("max_tokens", "logits"), [(0, 1 << 27), (0, 4 * VOCAB), (3, 1 << 27)])
def test_echo_scores_the_prompt_at_temperature_1(client, tiny_folder, monkeypatch, max_tokens, logits):
    monkeypatch.setattr("server.inference.prompt_scores.MAX_LOGITS", logits)
    prompts = [list(range(20, 31)), [9]]
    reply = client.completions.create(
        model=tiny_folder,
        prompt=prompts,
        echo=True,
        logprobs=1,
        max_tokens=max_tokens,
        temperature=0,
        extra_body=IDS,
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = plain_logprobs(tiny_model(), prompt[:1], prompt[1:] + choice.token_ids, 1).tolist()
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        assert len(choice.logprobs.text_offset) == len(prompt) + max_tokens


def test_a_stream_adds_up_to_the_whole_reply(client, tiny_folder):
    ask = {"model": tiny_folder, "messages": CHAT, "max_completion_tokens": 40, "seed": 1, "extra_body": IDS}
    whole = client.chat.completions.create(**ask).choices[0]
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **ask)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == whole.token_ids
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 40)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [VOCAB]}, 400, "outside the vocabulary"),
        ({"prompt": [5] * 1020}, 400, "maximum context length"),
        ({"n": 2, "temperature": 0}, 400, "n must be 1"),
        ({"max_tokens": 0}, 400, "unless echo"),
        ({"echo": True, "n": 2}, 400, "echo with"),
        ({"temperature": -1}, 400, "temperature"),
        ({"presence_penalty": 0.5}, 400, "does not support 'presence_penalty'"),
    ],
)
def test_a_bad_request_is_refused_by_name(client, tiny_folder, change, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        client.completions.create(**{"model": tiny_folder, "prompt": [5]} | change)
    assert refusal.value.status_code == status


def test_after_a_swap_the_server_holds_the_new_weights(client, inference_url, tiny_folder, tmp_path):
    new, server = tiny_model(seed=1), inference_server(inference_url, 5, 60)
    assert gap(client, tiny_folder, new)[0] > 0.1
    swap_weights(server, new, torch.float32, 7, tmp_path / "weights")
    found, versions = gap(client, tiny_folder, new)
    assert found < 1e-4
    assert versions == [{"version": "7", "start": 0, "end": 16}]
    with pytest.raises(Refused, match="not those of the served model"):
        swap_weights(server, tiny_model("qwen3"), torch.float32, 8, tmp_path / "weights")
    assert gap(client, tiny_folder, new)[0] < 1e-4


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("keep", "length"), ("wait", "length")])
def test_a_pause(client, completions, inference_url, tiny_folder, mode, reason):
    ask = {"model": tiny_folder, "prompt": [5], "max_tokens": 1000, "temperature": 0, "extra_body": IDS}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.completions.create, **ask)
        wait_until(lambda: completions.engine.computed_tokens)
        httpx.post(f"{inference_url}/pause", params={"mode": mode}, timeout=60)
        assert httpx.get(f"{inference_url}/is_paused").json() == {"is_paused": True}
        assert (completions.engine.computed_tokens == 1000) == (mode == "wait")
        httpx.post(f"{inference_url}/resume")
        choice = running.result().choices[0]
    assert choice.finish_reason == reason
    assert choice.token_ids == client.completions.create(**ask).choices[0].token_ids[: len(choice.token_ids)]


def test_a_client_that_leaves_frees_its_row(client, completions, tiny_folder):
    with client.completions.create(
        model=tiny_folder, prompt=[5], max_tokens=1000, stream=True, extra_body=IDS
    ) as stream:
        next(stream)
    completions.engine.pause("wait").result()
    assert completions.engine.computed_tokens < 1000
