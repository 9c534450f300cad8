"""Tool calls in a completion."""

import json

from hypothesis import strategies as st

from envlib import Completion
from envlib.policy.tools import CLOSE, OPEN, as_plain_text, for_template, parse_tool_calls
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


def slow_parse(text):
    answer = text.split("</think>")[-1]
    reasoning = text[: len(text) - len(answer)]
    if "<think>" in answer:
        return text, []
    if call := slow_call(answer.removeprefix("<|python_tag|>")):
        return reasoning, [call]
    (kept, *parts), calls = answer.split(OPEN), []
    for part in parts:
        inside, closed, after = part.partition(CLOSE)
        if closed and (call := slow_call(inside)):
            calls.append(call)
            kept += after
        else:
            kept += OPEN + part
    return reasoning + (kept.strip() if calls else kept), calls


def written(calls, rng):
    """The calls, and a completion that makes them."""
    style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
    texts = [json.dumps(call, **style).replace("<", "\\u003c") for call in calls]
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
    content, calls = parse_tool_calls(text)
    assert (content, pairs(calls)) == slow_parse(text)
    json.dumps(pairs(calls), allow_nan=False, ensure_ascii=False).encode()
    (message,) = for_template([message_of(text)])
    assert [call["function"] for call in message.get("tool_calls", [])] == pairs(calls)


@holds_for(CALLS)
def test_calls_in_a_plain_prompt_are_in_the_syntax_that_is_parsed(calls):
    text = "".join(OPEN + json.dumps(call).replace("<", "\\u003c") + CLOSE for call in calls)
    if "\\u003c" not in text:  # a prompt does not escape a tag inside an argument
        shown = as_plain_text([message_of(text)], [{"name": "f"}])[-1]["content"]
        assert pairs(parse_tool_calls(shown)[1]) == without_surrogates(calls)


UNITS = st.lists(
    st.sampled_from([*PIECES, *'{}["\\:,1 <', "<tool_", with_argument(1)]), min_size=1, max_size=3
)


@holds_for(st.tuples(st.sampled_from(["", OPEN, with_argument("")[:-14]]), UNITS.map("".join)), draws=15)
def test_the_work_grows_in_proportion_to_the_text(case):
    before, unit = case
    assert is_linear(lambda text: parse_tool_calls(before + text), unit)
    assert is_linear(lambda text: parse_tool_calls(before + text + CLOSE), unit)
