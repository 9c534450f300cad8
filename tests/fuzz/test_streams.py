"""An inference server's responses: server-sent events, whole bodies, plain text and stop strings."""

import contextlib
import json
import math
from types import SimpleNamespace

import httpx
import numpy as np
from hypothesis import strategies as st

from envlib import DistaffError
from envlib.clients.completions import parse_prompt_logprobs, request_segment
from envlib.clients.http import Service
from envlib.clients.stop_strings import truncate_choices
from envlib.clients.text_only import TextOnlyClient, retokenized
from envlib.types.routed_experts import encode_routed_experts
from envlib.types.weight_version import WeightVersion
from tests.fuzz.harness import finish, holds_for
from tests.fuzz.inputs import (
    ODD_VALUES,
    TEXTS,
    bent,
    chunks_of,
    damaged_json,
    garbled,
    is_linear,
    random_cuts,
    without_surrogates,
)

PIECES = ["data:", "data: ", "\n\n", "data: [DONE]\n\n", ": ping\n", "event: error\n", '"error":', '"abort"']
ROUTES = encode_routed_experts(np.zeros((2, 1, 1), np.uint8))


class Canned(Service):
    """Answers every request with the given chunks. It opens no connection."""

    def answering(self, chunks, streamed=True, breaks=False):
        async def body():
            for chunk in chunks:
                yield chunk
            if breaks:
                raise httpx.ReadError("reset")

        kind = "text/event-stream" if streamed else "application/json"
        self.response = httpx.Response(200, headers={"content-type": kind}, content=body())
        return self

    def stream(self, path, body):
        return contextlib.nullcontext(self.response)

    async def aonce(self, path, body):
        await self.response.aread()
        return self.response


SERVICE = Canned("the server", "http://127.0.0.1:1", "", 0, 1)


def read(chunks, streamed=True, breaks=False):
    """The segment and whether it broke off, or else the error, which must be a documented one."""
    try:
        service = SERVICE.answering(chunks, streamed, breaks)
        segment, failure = finish(request_segment(service, {}, WeightVersion(3)))
    except (DistaffError, httpx.TransportError) as error:
        return type(error), str(error).encode()
    return vars(segment) | {"routes": np.asarray(segment.routes).tolist(), "failed": failure is not None}


def choice(text="a", ids=(5,), logprobs=(-1.0,), **fields):
    return {
        "index": 0,
        "text": text,
        "token_ids": list(ids),
        "logprobs": {"token_logprobs": list(logprobs)},
    } | fields


def events(*choices):
    return b"".join(f"data: {json.dumps({'choices': [one]})}\n\n".encode() for one in choices)


TOKENS = st.lists(st.tuples(st.integers(0, 2**31 - 1), st.floats(-9999, 0)), min_size=1, max_size=3)


@st.composite
def completions(draw):
    """The choices of a valid stream, in which the weights change from version 3 to version 4."""
    parts = draw(st.lists(st.tuples(TEXTS, TOKENS), min_size=1, max_size=3))
    choices = [choice(text, *zip(*tokens, strict=True), finish_reason=None) for text, tokens in parts]
    count = sum(len(tokens) for _, tokens in parts)
    update = draw(st.integers(0, count))
    spans = [{"version": "3", "start": 0, "end": update}, {"version": "4:a", "start": update, "end": count}]
    choices[-1] |= {
        "finish_reason": draw(st.sampled_from(["stop", "length", "abort"])),
        "weight_versions": spans,
    }
    return choices


def framed(choices, rng):
    """A stream that is cut at any byte, and the choices whose lines arrived whole."""
    newline, ascii_only, data, ends = rng.choice(["\n", "\r\n"]), rng.random() < 0.5, b"", []
    for one in choices:
        before = rng.choice(["", "", ": ping\n", "id: 1\n", "data:\n\n", 'data: {"choices": []}\n\n'])
        line = (
            f"{before}data:{rng.choice(['', ' '])}{json.dumps({'choices': [one]}, ensure_ascii=ascii_only)}\n"
        )
        data += line.replace("\n", newline).encode(errors="backslashreplace")
        ends.append(len(data))
        data += newline.encode()
    data += rng.choice([b"", b"data: [DONE]\n\n"])
    data = data[: rng.choice([None, rng.randint(0, len(data)), rng.choice(ends) + rng.randint(-2, 1)])]
    return (
        chunks_of(data, random_cuts(data, rng)),
        choices[: sum(end <= len(data) for end in ends)],
        rng.random() < 0.3,
    )


HALF_AN_EMOJI = choice("\ud83d", finish_reason="stop")


@holds_for(
    completions(), vary=framed, examples=[([b"data:\n\n", events(HALF_AN_EMOJI)], [HALF_AN_EMOJI], False)]
)
def test_a_stream_that_is_cut_anywhere_gives_the_tokens_of_its_whole_events(case):
    chunks, arrived, breaks = case
    result = read(chunks, breaks=breaks)
    if not arrived:
        assert result[0] is (httpx.ReadError if breaks else httpx.RemoteProtocolError)
        return
    ids, reason = [token for one in arrived for token in one["token_ids"]], arrived[-1]["finish_reason"]
    update = arrived[-1].get("weight_versions", [{"end": len(ids)}])[0]["end"]
    assert result == {
        "text": "".join(without_surrogates(one["text"]) for one in arrived),
        "token_ids": ids,
        "logprobs": [value for one in arrived for value in one["logprobs"]["token_logprobs"]],
        "versions": [3] * update + [4] * (len(ids) - update),
        "finish_reason": reason or "abort",
        "stop_reason": None,
        "routes": None,
        "failed": breaks or not reason,
    }


def damaged(choices, rng):
    """A response, where to cut it into chunks, and whether it is streamed."""
    bodies, streamed = [{"choices": [one]} for one in choices], rng.random() < 0.8
    if rng.random() < 0.1:
        bodies.insert(rng.randint(0, len(bodies)), {"error": {"message": "Not now.", "code": 503}})
    if not streamed:
        bodies = [{"choices": [choices[-1] | {"routed_experts": ROUTES, "weight_versions": []}]}]
    texts, index = [json.dumps(body) for body in bodies], rng.randrange(len(bodies))
    if rng.random() < 0.8:
        texts[index] = damaged_json(bodies[index], rng)
    data = "".join(f"data: {text}\n\n" if streamed else text for text in texts).encode(errors="surrogatepass")
    data = garbled(data, rng, PIECES) if rng.random() < 0.2 else data
    return data, random_cuts(data, rng), streamed


def with_span(version="3", start=0, end=1):
    return events(
        choice(finish_reason="stop", weight_versions=[{"version": version, "start": start, "end": end}])
    )


MALFORMED = [
    *(b"data: [1]\n", b"data: {}\n", b"data: {\n", b"data: " + b"[" * 5000 + b"\n"),
    *(events(choice(ids=[token], finish_reason="stop")) for token in (True, 1.5, "5", -1, 2**31)),
    *(events(choice(logprobs=[value], finish_reason="stop")) for value in (None, math.nan, "-1", 10**400)),
    events(choice(ids=[5, 6]), choice(logprobs=[-1, -2], finish_reason="stop")),
    events(choice(finish_reason="stop"), choice(finish_reason="stop")),
    events(choice(), choice(index=1, finish_reason="stop")),
    *(with_span(end=2**40), with_span(start=-1), with_span(version="9" * 5000), with_span(version=2**31)),
    b'data: {"error": {"code": "%s"}}\n' % (b"9" * 5000),
]


def test_a_malformed_stream_is_an_error_and_not_a_completion():
    assert [data for data in MALFORMED if isinstance(read([data]), dict)] == []


@holds_for(completions(), vary=damaged, draws=50)
def test_any_response_gives_sound_tokens_or_a_documented_error_however_it_is_chunked(case):
    data, cuts, streamed = case
    result = read([data], streamed)
    assert ascii(read(chunks_of(data, cuts), streamed)) == ascii(result)
    if isinstance(result, dict):
        for token, logprob, version in zip(
            result["token_ids"], result["logprobs"], result["versions"], strict=True
        ):
            assert type(token) is type(version) is int and 0 <= token < 2**31 and 3 <= version < 2**31
            assert type(logprob) in (int, float) and math.isfinite(logprob)
        assert result["text"] == without_surrogates(result["text"])
        assert result["finish_reason"] in ("stop", "length", "abort")


@holds_for(
    st.lists(st.sampled_from([*PIECES, *'[{"1\r ']), min_size=1, max_size=2).map("".join),
    examples=["1"],
    draws=3,
)
def test_the_work_grows_in_proportion_to_the_stream(unit):
    def in_chunks(text):
        data = text.encode() * (4 if "\n" in unit else 64)
        return read(chunks_of(data, range(0, len(data), 1024)))

    assert is_linear(in_chunks, unit)


def echoed(tokens, rng):
    """A prompt, a response to it, and the log-probabilities in the response if it is intact."""
    values, top = [value for _, value in tokens], [{f"token_id:{token + 1}": -1.5} for token, _ in tokens]
    logprobs = {"token_logprobs": [None, *values[1:]], "top_logprobs": [None, *top[1:]]}
    body, prompt = {"choices": [{"index": 0, "logprobs": logprobs}]}, [token for token, _ in tokens]
    expected = [{}, *({token: value, token + 1: -1.5} for token, value in tokens[1:])]
    return (prompt, body, expected) if rng.random() < 0.1 else (prompt, bent(body, rng), None)


def echo_of(value, top):
    logprobs = {"token_logprobs": [None, value], "top_logprobs": [None, top]}
    return [5, 6], {"choices": [{"index": 0, "logprobs": logprobs}]}, None


@holds_for(
    TOKENS, vary=echoed, examples=[echo_of(10**400, {}), echo_of(-1, None), echo_of(-1, {"7": []})], draws=15
)
def test_echoed_logprobs_are_numbers_for_each_position_or_a_documented_error(case):
    prompt, body, expected = case
    try:
        (parsed,) = parse_prompt_logprobs(body, [prompt], top_k=1)
    except (LookupError, TypeError, ValueError):
        assert expected is None
        return
    assert len(parsed) == len(prompt) and all(
        type(value) is float for row in parsed for value in row.values()
    )
    assert expected in (None, parsed)


def text_response(text, rng):
    """A response, whether it is for a chat, and its text if it is intact."""
    chat, content = (
        rng.random() < 0.7,
        rng.choice([text, [{"type": "text", "text": text}, {"type": "image"}]]),
    )
    body = {
        "choices": [
            {"finish_reason": "stop"} | ({"message": {"content": content}} if chat else {"text": text})
        ]
    }
    return (json.dumps(body), chat, text) if rng.random() < 0.1 else (damaged_json(body, rng), chat, None)


@holds_for(
    TEXTS,
    vary=text_response,
    examples=[
        ('{"choices": [{"text": "a\\ud83d"}]}', False, "a\ud83d"),
        *((f'{{"choices": [{one}]}}', False, None) for one in ('{"text": 1}', '{"text": [1]}', "[" * 5000)),
        ('{"choices": [{"text": "", "finish_reason": []}]}', False, None),
    ],
    draws=15,
)
def test_a_text_only_response_gives_text_that_can_be_tokenized_or_a_documented_error(case):
    body, chat, expected = case
    request = {"temperature": 1} | (
        {"messages": [{"role": "user", "content": "q"}]} if chat else {"prompt": "q"}
    )
    service = SERVICE.answering([body.encode(errors="surrogatepass")], streamed=False)
    try:
        text, reason = finish(TextOnlyClient().complete(service, request))
    except DistaffError:
        assert expected is None
        return
    assert isinstance(text, str) and reason in ("stop", "length")
    assert text == without_surrogates(text if expected is None else expected)


def stop_case(alphabet, rng):
    def text(shortest, longest):
        return "".join(rng.choices(alphabet, k=rng.randint(shortest, longest)))

    return text(0, 12), [text(1, 3) for _ in range(rng.randint(0, 6))]


@holds_for(TEXTS.map("ab".__add__), vary=stop_case, draws=15)
def test_text_ends_where_a_scan_of_one_character_at_a_time_finds_a_stop_string(case):
    text, stop = case
    prefixes = (text[:end] for end in range(len(text) + 1))
    completed = (
        one.removesuffix(word)
        for one in prefixes
        for word in sorted(stop, key=len)[::-1]
        if one.endswith(word)
    )
    kept = next(completed, text)
    plain, chat = (
        SimpleNamespace(text=text, finish_reason="length"),
        SimpleNamespace(message=SimpleNamespace(content=text)),
    )
    truncate_choices([plain, chat], stop)
    assert (plain.text, chat.message.content, plain.finish_reason) == (
        kept,
        kept,
        "length" if kept == text else "stop",
    )
    start = next((index for index in range(len(text)) if text.startswith(tuple(stop), index)), len(text))
    completion = retokenized([], text, "length", stop, 0, None)
    assert (completion.text, completion.finish_reason) == (text[:start], plain.finish_reason)


VERSIONS = st.builds(WeightVersion, st.integers(0, 2**31 - 1), st.none() | TEXTS.filter(bool))


@holds_for(
    VERSIONS,
    vary=lambda version, rng: (version, rng.choice([garbled(str(version), rng), rng.choice(ODD_VALUES)])),
    draws=10,
)
def test_a_weight_version_is_read_back_and_anything_else_is_no_version(case):
    version, reported = case
    assert WeightVersion.parse(str(version)) == version
    parsed = WeightVersion.parse(reported)
    assert parsed is None or (parsed.version < 2**31 and str(parsed.version) in str(reported))
