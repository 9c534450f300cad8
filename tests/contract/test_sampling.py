"""The sampling routes, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from environments.punchline_tasks.reward_model import RemoteScorer
from envlib import APIServerConfig, ScoredDataGroup
from envlib.config import RunConfig
from envlib.runtime.pretrained import encode
from envlib.types.serialization import SerializedGroup
from tests.servers import WIDE, vllm_release
from tests.support import VOCAB, plain_logprobs, tiny_model, tiny_tokenizer
from trainer.teacher import TEACHER_LOGPROBS, connect_teacher

CHAT = [{"role": "user", "content": "the quick fox"}]
IDS = {"return_token_ids": True, "ignore_eos": True}
LONG = {"prompt": [5], "max_tokens": 600, "temperature": 0, "extra_body": IDS}


@pytest.fixture
def client(dense):
    with openai.OpenAI(base_url=f"{dense.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def control(served, route, method="POST"):
    return httpx.request(method, served.url + route, timeout=120).raise_for_status()


def test_the_server_describes_itself(client, dense):
    card = client.models.list().data[0]
    assert (card.id, card.max_model_len) == (dense.folder, 2048)
    settings = control(dense, "/server_info?config_format=json", "GET").json()["vllm_config"]["model_config"]
    assert (settings["dtype"], settings["logprobs_mode"]) == ("torch.float32", "processed_logprobs")
    tokens = httpx.post(f"{dense.url}/tokenize", json={"prompt": "<start>the fox"}).json()["tokens"]
    assert tokens == encode(tiny_tokenizer(), "<start>the fox")


@pytest.mark.parametrize("temperature", [0, 0.7, 1.5])
def test_logprobs_follow_the_temperature_and_not_the_models_defaults(client, dense, temperature):
    choice = client.completions.create(
        model=dense.folder, prompt=[5, 6, 7], temperature=temperature, logprobs=0, extra_body=IDS
    ).choices[0]
    expected = plain_logprobs(tiny_model(**WIDE), [5, 6, 7], choice.token_ids, temperature or 1)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_choices_come_in_prompt_major_order_with_consecutive_seeds(client, dense):
    ask = {"model": dense.folder, "max_tokens": 5, "logprobs": 2, "extra_body": IDS}
    response = client.completions.create(prompt=[[5, 6], [7]], n=2, seed=10, **ask)
    assert [(c.index, c.prompt_token_ids) for c in response.choices] == list(
        enumerate([[5, 6]] * 2 + [[7]] * 2)
    )
    alone = client.completions.create(prompt=[7], seed=11, **ask).choices[0]
    assert response.choices[3].token_ids == alone.token_ids != response.choices[2].token_ids
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 20)
    assert (
        len(response.choices[0].logprobs.top_logprobs) == len(response.choices[0].logprobs.text_offset) == 5
    )


def test_a_chat_equals_a_completion_of_its_rendered_prompt(client, dense):
    ask = {"model": dense.folder, "max_tokens": 9, "seed": 3, "extra_body": IDS}
    chat = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **ask)
    text = client.completions.create(
        prompt="<start>user\nthe quick fox<end><start>assistant\n", logprobs=0, **ask
    )
    chat_choice, text_choice = chat.choices[0], text.choices[0]
    assert (chat.prompt_token_ids, chat_choice.token_ids) == (
        text_choice.prompt_token_ids,
        text_choice.token_ids,
    )
    assert (chat_choice.message.content, chat_choice.finish_reason) == (text_choice.text, "length")
    assert [t.logprob for t in chat_choice.logprobs.content] == pytest.approx(
        text_choice.logprobs.token_logprobs, abs=1e-4
    )
    assert len(chat_choice.logprobs.content[0].top_logprobs) == 2


def test_each_of_the_models_end_tokens_ends_a_completion_and_is_in_its_ids(client, dense):
    response = client.completions.create(
        model=dense.folder,
        prompt=[5],
        n=24,
        max_tokens=400,
        temperature=2,
        seed=0,
        logprobs=0,
        extra_body={"return_token_ids": True},
    )
    ended = [choice for choice in response.choices if choice.finish_reason == "stop"]
    assert {choice.token_ids[-1] for choice in ended} == {0, 299}
    for choice in ended:
        assert not {0, 299} & set(choice.token_ids[:-1])
        assert len(choice.logprobs.token_logprobs) == len(choice.token_ids)


def test_a_stop_string_or_id_ends_a_completion_with_its_token(client, dense):
    ask, tokenizer = {"model": dense.folder, "prompt": [5], "max_tokens": 60, "seed": 1}, tiny_tokenizer()
    ids = client.completions.create(**ask, extra_body=IDS).choices[0].token_ids
    stop = next(text for token in ids[3:] if (text := tokenizer.decode([token])).isalpha() and text.isascii())
    count = next(n for n in range(61) if stop in tokenizer.decode(ids[:n]))
    choice = client.completions.create(**ask, stop=[stop], extra_body=IDS).choices[0]
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == (ids[:count], "stop", stop)
    assert stop not in choice.text
    choice = client.completions.create(**ask, extra_body=IDS | {"stop_token_ids": ids[4:5]}).choices[0]
    assert (choice.token_ids, choice.stop_reason) == (ids[: ids.index(ids[4]) + 1], ids[4])


async def test_echo_scores_a_prompt_as_the_punchline_reward_needs(granite):
    """On a server with no LoRA: with it, a CPU vLLM dies of scoring two prompts at once."""
    texts = [(list(range(20, 27)), [30, 31, 32]), ([9], [40])]
    scorer = RemoteScorer(APIServerConfig(base_url=granite.url), None, wait_timeout=5)
    for text, logprobs in zip(texts, await scorer.logprobs(texts), strict=True):
        assert logprobs == pytest.approx(
            plain_logprobs(tiny_model("granitemoe", **WIDE), *text, 1).tolist(), abs=1e-4
        )


def test_echo_puts_the_prompt_before_the_completion(client, dense):
    """The ids come from another request: with `return_token_ids`, vLLM 0.36 echoes no log-probabilities."""
    ask = {"model": dense.folder, "prompt": [20, 21, 22], "max_tokens": 3, "temperature": 0}
    ids = client.completions.create(**ask, extra_body=IDS).choices[0].token_ids
    choice = client.completions.create(**ask, echo=True, logprobs=1, extra_body={"ignore_eos": True}).choices[
        0
    ]
    expected = plain_logprobs(tiny_model(**WIDE), [20], [21, 22, *ids], 1).tolist()
    assert choice.logprobs.token_logprobs == [None, *(pytest.approx(value, abs=1e-4) for value in expected)]


def test_a_stream_adds_up_to_the_whole_completion(client, dense):
    ask = {"model": dense.folder, "messages": CHAT, "max_completion_tokens": 40, "seed": 1, "extra_body": IDS}
    whole = client.chat.completions.create(**ask).choices[0]
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **ask)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.message.content
    assert [
        token for choice in choices for token in getattr(choice, "token_ids", None) or []
    ] == whole.token_ids
    assert (choices[-1].finish_reason, last.usage.completion_tokens) == ("length", 40)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [10 * VOCAB]}, 400, "vocabulary"),
        ({"prompt": [5] * 2049}, 400, "maximum context length"),
        ({"n": 2, "temperature": 0}, 400, "n must be 1"),
        ({"temperature": -1}, 400, "temperature"),
    ],
)
def test_a_bad_request_is_refused_by_name(client, dense, change, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as error:
        client.completions.create(**{"model": dense.folder, "prompt": [5]} | change)
    assert error.value.status_code == status


@pytest.mark.parametrize(
    ("stop", "state", "start", "reason"),
    [
        ("/pause?mode=abort", "is_paused", "/resume", "abort"),
        ("/pause?mode=keep", "is_paused", "/resume", "length"),
        ("/pause?mode=wait", "is_paused", "/resume", "length"),
        ("/sleep?level=1", "is_sleeping", "/wake_up", "abort"),
    ],
)
def test_a_pause_or_a_sleep(client, dense, stop, state, start, reason):
    with client.completions.create(model=dense.folder, stream=True, **LONG) as stream:
        chunks = [next(stream)]
        control(dense, stop)
        assert control(dense, f"/{state}", "GET").json() == {state: True}
        if "keep" not in stop:
            chunks += stream  # it ends with no need of a resume
        control(dense, start)
        chunks += stream
    ids = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert (chunks[-1].choices[0].finish_reason, len(ids) == 600) == (reason, reason == "length")
    again = client.completions.create(model=dense.folder, **LONG | {"max_tokens": min(len(ids), 50)})
    assert ids[:50] == again.choices[0].token_ids


def test_a_request_during_a_pause_is_held_and_a_second_pause_returns_it_empty(backend, client, dense):
    if backend == "vllm" and vllm_release() >= (0, 33):
        pytest.skip("from 0.33, vLLM refuses such a request")
    control(dense, "/pause")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(client.completions.create, model=dense.folder, **LONG)
        while not held.done():
            control(dense, "/pause")
    control(dense, "/resume")
    assert (held.result().choices[0].finish_reason, held.result().choices[0].token_ids) == ("abort", [])


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_served_teacher_scores_tokens_up_to_a_constant_at_each_position(granite, temperature):
    teacher = connect_teacher(RunConfig(model=granite.folder, teacher={"base_url": granite.url}))
    model, prompt, replies = tiny_model("granitemoe", **WIDE), [5, 6, 7], range(10, 16)
    tokens, masks = [[*prompt, n] for n in replies], [[-100] * 3 + [n] for n in replies]
    group = ScoredDataGroup(tokens=tokens, masks=masks, scores=[0.0] * 6, temperature=temperature)
    rows = teacher.score([SerializedGroup.of(group)])[0].arrays[TEACHER_LOGPROBS]
    errors = [
        row[-1] - plain_logprobs(model, prompt, [n], temperature).item()
        for row, n in zip(rows, replies, strict=True)
    ]
    assert errors == pytest.approx([0 if temperature == 1 else errors[0]] * 6, abs=1e-4)
