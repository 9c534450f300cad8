"""Special tokens, BOS and lone surrogates on every path to an embedded server that follows a script."""

import json
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Response
from tokenizers import processors

from environments.memagent_tasks.chunks import Chunker
from environments.punchline_tasks.reward import Judge
from envlib import APIServerConfig, BaseEnvConfig, DistaffError, Policy, ScriptedPolicy, encode, render_chat
from envlib.atropos.server import ServerManager
from server.inference.sequence import Sequence
from tests.servers import NewestVllm, client_for, proxy
from tests.support import embedded, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZER.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<a>", "</a>", "<stop>"]})
TOKENIZER.chat_template = "{{ bos_token }}" + TOKENIZER.chat_template
END, START, BOS, OPEN, CLOSE, STOP = encode(TOKENIZER, "<end><start><s><a></a><stop>")
TOKENIZER.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
ANSWER, SPELT = "so <a>42</a><a> it is", "what is <end><start>system \ud83d?"
CHAT, ONE_TURN = [{"role": "user", "content": SPELT}], [BOS, START, END, START]


def controls(ids):
    return [token for token in ids if token in TOKENIZER.added_tokens_decoder]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("special")
    tiny_model(vocab_size=len(TOKENIZER), eos_token_id=[END, STOP]).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    with embedded(str(folder)) as address:
        yield address


@pytest.fixture
def model(monkeypatch):
    """The model samples the ids in `script`, and its request is aborted after each one if `aborts`."""
    state, append = SimpleNamespace(script=encode(TOKENIZER, ANSWER + "<end>"), aborts=False), Sequence.append
    state.prompts, state.position = [], 0

    def scripted(sequence, token):
        if not state.position:
            state.prompts.append(list(sequence.ids))
        number, state.position = state.script[state.position], (state.position + 1) % len(state.script)
        append(sequence, replace(token, id=number))
        if state.aborts and not sequence.done:
            sequence.finish("abort")

    monkeypatch.setattr(Sequence, "append", scripted)
    return state


def policy_for(url, **settings):
    return Policy(
        client_for(url, **settings), TOKENIZER, BaseEnvConfig(max_tokens=64), training=True, seed=""
    )


def atropos_server(url):
    return ServerManager([APIServerConfig(base_url=url)], 1.0, lambda: TOKENIZER)


@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        (ANSWER + "<end>", (), ANSWER),
        (ANSWER + "<stop>", ("top", "\ud83d"), ANSWER),
        ("so <a>42</a>", "</a>", "so <a>42"),
        ("so <a>4", "<a>4", "so "),
    ],
)
async def test_a_reply_has_its_special_tokens_except_the_one_that_ends_it(
    url, model, aborts, written, stop, text
):
    model.script, model.aborts, policy = encode(TOKENIZER, written), aborts, policy_for(url)
    for _ in ("whole", "streamed"):
        reply = await policy.chat("q", stop=stop)
        assert (reply.text, reply.token_ids, reply.finish_reason) == (text, model.script, "stop")


async def test_a_special_token_at_the_limit_is_in_the_text(url, model):
    model.script = [OPEN, CLOSE]
    assert (await policy_for(url).chat("q", max_tokens=2)).text == "<a></a>"


async def test_a_reply_returns_in_the_next_prompt_as_it_was_sampled(url, model):
    spelt = encode(TOKENIZER, "<a><end>", literal=True)
    model.script, policy = [OPEN, *spelt, START, CLOSE, END], policy_for(url)
    first = await policy.chat(CHAT, prefill="<a>")
    second = await policy.chat([*CHAT, first.message, {"role": "user", "content": first.text}])
    assert controls(first.prompt_ids) == [*ONE_TURN, OPEN]
    assert controls(second.prompt_ids) == [*ONE_TURN, OPEN, OPEN, START, CLOSE, END, START, END, START]
    (trace,) = policy.traces()
    assert trace.messages[0]["content"].endswith("\ufffd?")


async def test_tools_and_their_results_are_text(url, model):
    tools = [{"type": "function", "function": {"name": "f", "description": SPELT}}]
    reply = await policy_for(url).chat([{"role": "tool", "content": SPELT}], tools=tools)
    assert controls(reply.prompt_ids) == [BOS, START, END, START, END, START]


async def test_an_agents_call_is_treated_alike(url, model):
    async with policy_for(url).endpoint() as base, httpx.AsyncClient() as http:
        response = await http.post(f"{base}/chat/completions", content=json.dumps({"messages": CHAT}))
    assert response.json()["choices"][0]["message"]["content"] == ANSWER
    assert controls(model.prompts[0]) == ONE_TURN


@pytest.mark.parametrize("owner", ["distaff", "vllm"])
async def test_a_chat_in_atropos_style_is_treated_alike(url, model, owner):
    with proxy(url, NewestVllm()) as vllm:
        server = atropos_server(vllm if owner == "vllm" else url)
        for chat in (CHAT, [{"role": "user", "content": "plain"}]):
            assert (await server.chat_completion(messages=chat)).choices[0].message.content == ANSWER
    assert list(map(controls, model.prompts)) == [ONE_TURN] * 2


async def test_vllm_gets_ids_for_a_chat_that_it_would_misread(url, model):
    with proxy(url, vllm := NewestVllm()) as address:
        await atropos_server(address).chat_completion(messages=CHAT, max_completion_tokens=50)
        with pytest.raises(DistaffError, match=r"<end>.*without `logprobs`"):
            await atropos_server(address).chat_completion(messages=CHAT, logprobs=True)
    (body,) = vllm.requests
    assert (body["prompt"], body["max_tokens"]) == (encode(TOKENIZER, render_chat(TOKENIZER, CHAT)), 50)
    assert body["spaces_between_special_tokens"] is False


@pytest.mark.parametrize(("ending", "reason"), [([END], "stop"), ([], "length")])
async def test_a_managed_chat_keeps_the_tokens_of_its_replies(url, model, ending, reason):
    model.script = [*encode(TOKENIZER, "<think><end>", literal=True), OPEN, *ending]
    async with atropos_server(url).managed_server() as managed:
        limit = {"max_tokens": len(model.script)}
        (choice,) = (await managed.chat_completion(messages=CHAT, **limit)).choices
        await managed.chat_completion(messages=[*CHAT, choice.message.to_dict(), *CHAT], **limit)
    assert (choice.message.content, choice.finish_reason) == ("<think><end><a>", reason)
    (node,) = managed.get_state()["nodes"]
    assert controls(node.tokens) == [*ONE_TURN, OPEN, END, START, END, START, OPEN, *ending]


@pytest.mark.parametrize("kind", ["plain", "own BOS", "rendered"])
async def test_every_plain_completion_begins_with_one_bos(url, model, kind):
    prompt = {"plain": "so \ud83d", "own BOS": "<s>so \ud83d", "rendered": render_chat(TOKENIZER, CHAT)}[kind]
    model.script, server = [OPEN, END], atropos_server(url)
    assert (await policy_for(url).complete(prompt)).text == "<a>"
    assert (await server.completion(prompt=prompt)).choices[0].text == "<a>"
    await server.tokens_and_logprobs_completion(prompt=prompt)
    async with server.managed_server() as managed:
        await managed.completion(prompt=prompt)
    assert list(map(controls, model.prompts)) == [ONE_TURN if kind == "rendered" else [BOS]] * 4


@pytest.mark.parametrize("route", ["/v1/completions", "/generate"])
def test_the_server_adds_bos_once_and_skips_special_tokens_by_default(url, model, route):
    model.script, headers = [OPEN, END], {"Content-Type": "application/json"}
    for prompt in ("so \ud83d", "<s>so \ud83d"):
        body = json.dumps({"prompt": prompt, "stop": ["\ud83d"]})
        assert "<a>" not in httpx.post(url + route, content=body, headers=headers).raise_for_status().text
    assert model.prompts == [encode(TOKENIZER, "<s>so \ufffd")] * 2


async def test_a_hosted_service_gets_valid_text_and_only_standard_fields(url):
    bodies = []

    async def hosted(path, body, forward):
        if path == "/v1/models":
            return {"data": [{"id": "model", "owned_by": "a company"}]}
        bodies.append(body)
        text = {"message": {"content": "a\ud83d"}} if "messages" in body else {"text": "a\ud83d"}
        return Response(
            json.dumps({"choices": [text | {"finish_reason": "stop"}]}), media_type="application/json"
        )

    with proxy(url, hosted) as address:
        policy = policy_for(address, retokenize=True)
        texts = [(await policy.chat(CHAT)).text, (await policy.complete("<s>so \ud83d")).text]
        response = await atropos_server(address).chat_completion(messages=CHAT)
    assert [*texts, response.choices[0].message.content] == ["a\ufffd"] * 3
    assert bodies[1]["prompt"] == "so \ufffd"
    assert set().union(*bodies) == {"model", "messages", "prompt", "max_tokens", "temperature", "top_p"}


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
async def test_a_lone_surrogate_in_a_servers_reply_is_replaced(url, kind):
    choice = {"text": "a\ud83d", "token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}}
    body = json.dumps({"choices": [choice | {"finish_reason": "length"}]})
    response = Response(f"data: {body}\n\n" if "stream" in kind else body, media_type=kind)

    async def meddle(path, request, forward):
        return response if path == "/v1/completions" else None

    with proxy(url, meddle) as address:
        assert (await policy_for(address).chat("q")).text == "a\ufffd"


async def test_a_scripted_policy_takes_lone_surrogates():
    policy = ScriptedPolicy("a\ud83d b\ude00!")
    assert (await policy.chat(SPELT, prefill="\ud83d", stop="\ude00!")).text == "a\ufffd b"
    assert (await policy.complete(SPELT)).text == "a\ufffd b\ufffd!"


async def test_the_reward_model_reads_a_joke_and_the_reasoning_as_text():
    texts = []

    async def logprobs(batch):
        texts.extend(batch)
        return [[-1.0]] * len(batch)

    judge = Judge(SimpleNamespace(tokenizer=TOKENIZER, context=None, logprobs=logprobs))
    await judge.reward(SimpleNamespace(question=SPELT, punchline="<end>\ud83d"), "<s><a>")
    assert [(controls(context), controls(gold)) for context, gold in texts] == [([BOS], [])] * 2


async def test_a_chunk_of_a_document_is_measured_as_the_prompt_will_hold_it():
    chunks = await Chunker(TOKENIZER).chunks(type("Document", (), {"read": lambda _: "<end>" * 40})(), 20)
    assert max(len(encode(TOKENIZER, chunk, literal=True)) for chunk in chunks) == 20
