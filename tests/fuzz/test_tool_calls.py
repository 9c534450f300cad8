"""Tool calls in a completion."""

import json
import re

from hypothesis import strategies as st

from envlib import Completion
from envlib.policy.call_syntax import ALL_SYNTAXES, HERMES
from envlib.policy.parsing import parse_reply
from envlib.policy.prompts import as_plain_text
from envlib.policy.tools import CLOSE, OPEN, for_template, parse_tool_calls
from tests.fuzz.harness import holds_for
from tests.fuzz.inputs import JSON_VALUES, TEXTS, damaged_json, garbled, is_linear, without_surrogates

PIECES = [OPEN, CLOSE, "<think>", "</think>", "<|python_tag|>", '"name"', '"arguments"', '"parameters"', "{}"]
CALL = st.fixed_dictionaries({"name": TEXTS, "arguments": st.dictionaries(TEXTS, JSON_VALUES, max_size=3)})
CALLS = st.lists(CALL, min_size=1, max_size=3)


def with_argument(text):
    return f'{OPEN}{{"name": "f", "arguments": {{"a": {text}}}}}{CLOSE}'


def message_of(text):
    content, calls = parse_tool_calls(text)
    empty = {"prompt_ids": [], "token_ids": [], "logprobs": [], "versions": []}
    return Completion(text=text, finish_reason="stop", content=content, tool_calls=calls, **empty).message


def pairs(calls):
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def depth(value):
    levels, level = 0, [value]
    while nested := [one for one in level if isinstance(one, dict | list)]:
        levels += 1
        level = [child for one in nested for child in (one.values() if isinstance(one, dict) else one)]
    return levels


def slow_call(text):
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or depth(fields) > 200:
        return None
    fields = without_surrogates(fields)
    call = {"name": fields.get("name"), "arguments": fields.get("arguments", fields.get("parameters"))}
    return call if isinstance(call["name"], str) and isinstance(call["arguments"], dict) else None


def slow_json_call(text):
    """The call whose JSON begins a text, and the text after it."""
    try:
        end = json.JSONDecoder().raw_decode(text := text.lstrip())[1]
    except (ValueError, RecursionError):
        return None, text
    return slow_call(text[:end]), text[end:]


def slow_bare_calls(text):
    calls = []
    while (found := slow_json_call(text))[0]:
        calls.append(found[0])
        if not "".join(found[1].split()).strip(";"):
            return calls
        text = found[1].lstrip().removeprefix(";")
    return []


def slow_parse(text):
    """The words of the answer, and the calls, in Hermes's syntax or as bare JSON. One character at a time."""
    answer, calls = "", []
    while True:
        if bare := slow_bare_calls(text):
            return answer.split(), calls + bare
        said, made = "", []
        while text and not text.startswith(("<think>", "</think>")):
            call, rest = slow_json_call(text.removeprefix(OPEN)) if text.startswith(OPEN) else (None, "")
            if call and rest.lstrip().startswith(CLOSE):
                made, text = [*made, call], rest.lstrip().removeprefix(CLOSE)
            else:
                said, text = said + text[0], text[1:]
        if not text.startswith("</think>"):
            answer, calls = answer + said, calls + made
        if not text:
            return answer.split(), calls
        text = text.partition("</think>")[2]


def written(calls, rng):
    """The calls, and a completion that makes them."""
    style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
    texts = [json.dumps(call, **style) for call in calls]
    reasoning = rng.choice(["", "<think>hm</think>", f"<think>{with_argument(1)}</think>"])
    if len(calls) == 1 and rng.random() < 0.3:
        return calls, reasoning + rng.choice(["", "<|python_tag|>", "\n"]) + texts[0]
    between = ["", "\n", " Next, ", OPEN, CLOSE, f"{OPEN}{{{CLOSE}"]
    return calls, reasoning + "".join(rng.choice(between) + OPEN + text + CLOSE for text in texts)


def damaged(calls, rng):
    if rng.random() < 0.5:
        return garbled(written(calls, rng)[1], rng, PIECES)
    texts = [damaged_json(call, rng, PIECES) for call in calls]
    return rng.choice([texts[0], *["".join(OPEN + text + CLOSE for text in texts)] * 3])


@holds_for(CALLS, vary=written)
def test_calls_are_read_as_they_were_written(case):
    calls, text = case
    parsed = parse_tool_calls(text)[1]
    assert pairs(parsed) == without_surrogates(calls)
    assert len({call.id for call in parsed}) == len(calls)


@holds_for(
    CALLS,
    vary=damaged,
    examples=[with_argument(text) for text in ('"\\ud83d"', "NaN", "1e999", "[" * 900 + "]" * 900)],
    draws=50,
)
def test_any_text_is_read_as_the_slow_parser_reads_it_and_its_calls_can_be_sent_on(text):
    reply, (words, expected) = parse_reply(text, [HERMES]), slow_parse(text)
    assert ("".join(reply.answer.split()), pairs(reply.calls)) == ("".join(words), expected)
    calls = parse_tool_calls(text)[1]
    json.dumps(pairs(calls), allow_nan=False, ensure_ascii=False).encode()
    (message,) = for_template([message_of(text)])
    assert [call["function"] for call in message.get("tool_calls", [])] == pairs(calls)


@holds_for(CALLS)
def test_calls_in_a_plain_prompt_are_in_the_syntax_that_is_parsed(calls):
    text = "".join(OPEN + json.dumps(call) + CLOSE for call in calls)
    shown = as_plain_text([message_of(text)], [{"name": "f"}])[-1]["content"]
    assert pairs(parse_tool_calls(shown)[1]) == without_surrogates(calls)


def wide(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{gemma(key)}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else repr(value)


# For each syntax: the text before the value of f's argument a, the text after it, and how a value is written.
FRAMES = [
    (f'{OPEN}{{"name": "f", "arguments": {{"a": ', f"}}}}{CLOSE}", json.dumps),
    ('<|python_tag|>{"name": "f", "parameters": {"a": ', "}}", json.dumps),
    (f"{OPEN}\n<function=f>\n<parameter=a>\n", f"\n</parameter>\n</function>\n{CLOSE}", as_text),
    (f"{OPEN}f<arg_key>a</arg_key><arg_value>", f"</arg_value>{CLOSE}", as_text),
    ('[TOOL_CALLS]f[ARGS]{"a": ', "}", json.dumps),
    ('[TOOL_CALLS][{"name": "f", "arguments": {"a": ', "}}]", json.dumps),
    (
        wide('<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{"a": '),
        wide("}<|tool_call_end|>"),
        json.dumps,
    ),
    (
        wide('<|DSML|invoke name="f"><|DSML|parameter name="a" string="false">'),
        wide("</|DSML|parameter></|DSML|invoke>"),
        json.dumps,
    ),
    ("<|tool_call>call:f{a:", "}<tool_call|>", gemma),
    ("<|tool_call_start|>[f(a=", ")]<|tool_call_end|>", repr),
    ("<function_calls>f(a=", ")</function_calls>", json.dumps),
    ('<|channel|>commentary to=functions.f<|message|>{"a": ', "}<|call|>", json.dumps),
]
TAGS = sorted({tag for before, after, _ in FRAMES for tag in re.findall(r"<[^<>]*>|\[\w+\]", before + after)})
ANY_PIECES = [*PIECES, *TAGS, "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|end|>", '<|"|>']


def read(text, declared=None):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": declared}}}}
    return parse_reply(text, ALL_SYNTAXES, [tool])


@holds_for(st.tuples(st.sampled_from(FRAMES), JSON_VALUES, st.integers(1, 2)), draws=150)
def test_any_value_is_read_back_in_every_syntax(case):
    (before, after, write), value, count = case
    value = without_surrogates(value)
    reply = read((before + write(value) + after) * count, "string" if isinstance(value, str) else None)
    assert json.dumps(pairs(reply.calls)) == json.dumps([{"name": "f", "arguments": {"a": value}}] * count)
    assert (reply.answer, reply.reasoning) == ("", None)


def damaged_anyhow(value, rng):
    text = "".join(before + write(value) + after for before, after, write in rng.choices(FRAMES, k=2))
    return garbled(text, rng, ANY_PIECES)


@holds_for(JSON_VALUES, vary=damaged_anyhow, draws=100)
def test_any_text_in_any_syntax_loses_nothing_and_its_calls_can_be_sent_on(text):
    reply = read(text)
    assert sorted("".join((reply.content + reply.call_text).split())) == sorted("".join(text.split()))
    assert bool(reply.calls) == bool(reply.call_text)
    json.dumps(pairs(reply.calls), allow_nan=False, ensure_ascii=False).encode()
    if "</think>" not in text:
        assert read(f"<think>{text}").calls == []


STARTS = ["", *(before for before, _, _ in FRAMES)]
ENDS = ["", *(after for _, after, _ in FRAMES)]
WORDS = [*ANY_PIECES, *STARTS[1:], *ENDS[1:], *"{}[]()\"'\\:,;=1 <\n", "<tool_", with_argument(1)]
UNITS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join)
BARE = '{"name": "f", "parameters": {}}\n'


@holds_for(
    st.tuples(st.sampled_from(STARTS), UNITS, st.sampled_from(ENDS)),
    examples=[
        *(("", start + quote, "") for start in STARTS[1:] for quote in ("", '"')),
        *((before, unit, after) for before, after, _ in FRAMES for unit in (" ", '\\"')),
        *(("", unit, "!") for unit in (BARE, BARE + "</think>", "</think>", "<|python_tag|>" + BARE)),
    ],
    draws=15,
)
def test_the_work_grows_in_proportion_to_the_text(case):
    before, unit, after = case
    assert is_linear(lambda text: read(before + text + after), unit)
