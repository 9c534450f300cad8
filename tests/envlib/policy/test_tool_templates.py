"""Calls, results and reasoning go through real chat templates and come back the same."""

import json
import os
import re

import pytest

from distaff.doctor.tool_calls import check_tool_calls
from envlib import ScriptedPolicy, render_chat
from envlib.policy.prompts import prepare_chat
from envlib.policy.template_traits import template_traits
from envlib.runtime.pretrained import decode, encode
from tests.chat_templates import ROOT, TEMPLATES, needs_templates, tokenizer_of, tokenizer_with

pytestmark = needs_templates

FAMILIES = ("qwen", "llama", "mistral", "glm", "deepseek", "gptoss", "gemma", "nemotron", "olmo", "laguna")
PLAIN = {"city": "Oslo", "days": 3}
AWKWARD = {
    "city": '\n  Zürich\'s "北京" 😀,\n\\n {a: 1} </b> <think> ',
    "code": "007",
    "count": "3",
    "days": -2,
    "exact": False,
    "filter": {"above": [1.5, None, True, 'it\'s "x"\n'], "empty": {}},
    "note": "",
    "points": [[1, "2"], {"é": "null"}],
    "truth": "true",
}
TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}
PROPERTIES = {key: {"type": TYPES[type(value)], "description": "A value."} for key, value in AWKWARD.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Tell the weather.", "parameters": PARAMETERS},
    }
    for name in ("forecast", "get_time")
]
CALLS = [("forecast", AWKWARD), ("get_time", {}), ("forecast", PLAIN)]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Will it rain?"}]
ENDINGS = (
    "<|im_end|>",
    "</s>",
    "<|eot_id|>",
    "<|call|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|tool_response>",
    "<turn|>",
    "</assistant>",
    "<|observation|>",
)


def calling(calls, as_json=False, **fields):
    write = (lambda value: json.dumps(value, ensure_ascii=False)) if as_json else dict
    functions = [{"name": name, "arguments": write(arguments)} for name, arguments in calls]
    listed = [{"id": f"call{n:05d}", "type": "function", "function": one} for n, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def stock(tokenizer, chat, prompt=True):
    return tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False, add_generation_prompt=prompt)


def written(tokenizer, calls, **fields):
    """A message with these calls, and the reply that transformers alone renders, if it has them all."""
    for as_json in (False, True):
        message = calling(calls, as_json, **fields)
        try:
            prompt, text = stock(tokenizer, QUESTION), stock(tokenizer, [*QUESTION, message], False)
            other = stock(tokenizer, [*QUESTION, {"role": "assistant", "content": "?"}], False)
        except Exception:
            continue
        start = len(prompt if text.startswith(prompt) else os.path.commonprefix([text, other]))  # noqa: RUF071
        reply = text[start - text[:start].endswith("<") :].rstrip("\n")
        if all(name in reply for name, _ in calls):
            closing = "</think>" if prompt.rstrip().endswith("<think>") and "</think>" not in reply else ""
            return message, closing + next(
                (reply.removesuffix(e) for e in ENDINGS if reply.endswith(e)), reply
            )
    return None, None


async def two_turns(tokenizer, reply, **options):
    policy = ScriptedPolicy([reply, "Done."], tokenizer=tokenizer)
    first = await policy.chat(QUESTION, tools=TOOLS, **options)
    results = [call.result(f"result-{n}") for n, call in enumerate(first.tool_calls)]
    second = await policy.chat([*QUESTION, first.message, *results], tools=TOOLS)
    return first, results, decode(tokenizer, second.prompt_ids), len(policy.traces())


def pairs(completion):
    return [(call.name, call.arguments) for call in completion.tool_calls]


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_rendered_call_is_read_back_or_doctor_says_that_it_cannot_be(name):
    tokenizer = tokenizer_of(name)
    (finding,) = check_tool_calls(tokenizer, {})
    assert finding.verdict == "ok" or (
        "cannot be read back" in finding.text and not name.startswith(FAMILIES)
    )
    if finding.verdict != "ok":
        return
    renders_calls = False
    for calls in (CALLS[:1], CALLS):
        message, reply = written(tokenizer, calls)
        if reply is None:
            continue
        renders_calls = True
        first, results, prompt, _ = await two_turns(tokenizer, reply)
        assert pairs(first) == calls
        assert json.dumps(pairs(first)) == json.dumps(calls)  # which tells False from 0
        if reply.startswith("</think><\uff5ctool"):  # DeepSeek-R1's template takes the reasoning as content
            message["content"] = "<think>\n</think>"
        expected = stock(tokenizer, [*QUESTION, message, *results])
        assert prompt.rpartition("rain?")[2] == expected.rpartition("rain?")[2]
    # Whether or not the template writes them, the prompt has the tools, and each call and result.
    results = [{"role": "tool", "tool_call_id": f"call{n:05d}", "content": f"result-{n}"} for n in range(3)]
    chat, options = prepare_chat(tokenizer, [*QUESTION, calling(CALLS, as_json=True), *results], TOOLS)
    prompt = render_chat(tokenizer, chat, **options)
    wanted = ["Tell the weather.", "Be brief.", "北京", "Oslo", "result-0", "result-1", "result-2"]
    assert [text for text in wanted if text not in prompt] == []
    assert renders_calls or not name.startswith(
        ("qwen3", "llama3_2", "mistral_m", "glm", "deepseekv4", "gptoss")
    )


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
async def test_the_next_turn_extends_the_sequence_wherever_the_template_allows(name):
    tokenizer = tokenizer_of(name)
    thought = {"reasoning_content": "I think.\nI am sure."}
    for fields in ({}, {"content": "Let me see."}, thought, thought | {"content": "Let me see."}):
        message, reply = written(tokenizer, CALLS[2:], **fields)
        if reply is None or name.startswith(("inkling", "muse")):
            continue
        first, results, prompt, sequences = await two_turns(tokenizer, reply)
        assert pairs(first) == CALLS[2:]
        if "I think" in reply:
            assert first.reasoning == thought["reasoning_content"]
            assert first.answer in ("", message["content"])
        expected = stock(tokenizer, [*QUESTION, message, *results])
        if expected.startswith(stock(tokenizer, QUESTION) + reply):
            assert (sequences, prompt.rpartition("rain?")[2]) == (1, expected.rpartition("rain?")[2])


HERMES = '<tool_call>\n{"name": "forecast", "arguments": {"city":"Osl\\u006f","days":3}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=forecast>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>forecast<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"
)
MISTRAL = '[TOOL_CALLS]forecast[ARGS]{"city":"Oslo","days":3}'
DEEPSEEK = (
    '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>forecast\n```json\n{"city":"Oslo","days":3}\n```'
    "<|tool_call_end|><|tool_calls_end|>"
).translate({ord("|"): "\uff5c", ord("_"): "\u2581"})
GEMMA = '<|tool_call>call:forecast{city:<|"|>Oslo<|"|>,days:3}<tool_call|>'
LFM2 = '<|tool_call_start|>[forecast(city="Oslo", days=3)]<|tool_call_end|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY = '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"city":"Oslo","days":3}'


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\nWait.\n{HERMES}"),
        ("qwen3_5_think", f"Hm.\n</think>\n\nWait.\n\n{XML}"),
        ("nemotron_3_ultra", f"Hm.\n</think>Wait.\n{XML}"),
        ("mistral_medium_3_5", f"[THINK] Hm.\n[/THINK]\nWait. {MISTRAL}"),
        ("deepseekv3", f"Hm.\n</think>\n\nWait.{DEEPSEEK}"),
        ("deepseekv3_v3", f"<think>Hm.</think>Wait.{DEEPSEEK}"),
        ("gemma4_v5", f"<|channel>thought\nHm.\n<channel|>Wait.{GEMMA}"),
        ("lfm2", f"<think>Hm.</think>{LFM2}Wait."),
        ("gemma", f"<think>Hm.</think>{HERMES}\nWait."),
    ],
    ids=lambda value: value[:18],
)
async def test_a_reply_keeps_its_own_spacing_and_escapes_where_the_template_lets_it(name, reply):
    first, _, prompt, sequences = await two_turns(tokenizer_of(name), reply)
    assert (first.reasoning, first.answer, pairs(first)) == ("Hm.", "Wait.", CALLS[2:])
    assert (sequences, "result-0" in prompt) == (1, True)


@pytest.mark.parametrize(
    ("name", "before", "call", "stop"),
    [
        ("qwen3", "<think>", HERMES, "</tool_call>"),
        ("qwen3_5_think", "", XML, "</tool_call>"),
        ("qwen3_5_think", "", XML, "</function>"),
        ("glm5", "", GLM, "</tool_call>"),
        ("deepseekv3", "", DEEPSEEK, "<\uff5ctool\u2581call\u2581end\uff5c>"),
        ("mistral_medium_3_5", "[THINK]", MISTRAL, "}"),
    ],
    ids=range(6),
)
async def test_a_call_counts_if_it_ends_at_its_stop_string_but_not_inside_thinking(name, before, call, stop):
    closing = "[/THINK]" if before == "[THINK]" else "</think>"
    replies = [f"{before}Or {call}", f"{before}{call}{closing}No.", f"{before}Hm.{closing}{call} It rains."]
    policy = ScriptedPolicy(replies, tokenizer=tokenizer_of(name))
    open_thought, closed = [await policy.chat(QUESTION, tools=TOOLS) for _ in range(2)]
    assert (open_thought.tool_calls, open_thought.reasoning, open_thought.answer) == ([], f"Or {call}", "")
    assert (closed.tool_calls, closed.reasoning, closed.answer) == ([], call, "No.")
    stopped = await policy.chat(QUESTION, tools=TOOLS, stop=stop)
    assert (pairs(stopped), stopped.answer, stop in stopped.text) == (CALLS[2:], "", False)


async def test_gpt_oss_is_read_as_the_model_writes_and_is_shown_as_its_template_does():
    tokenizer = tokenizer_of("gptoss")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    first, _, prompt, _ = await two_turns(tokenizer, ANALYSIS + preamble + HARMONY)
    assert (first.reasoning, first.answer, pairs(first)) == ("Hm.", "Wait.", CALLS[2:])
    assert "analysis<|message|>Hm.\n\nWait.<|end|><|start|>assistant to=functions.forecast" in prompt
    thought = f"<|channel|>analysis<|message|>Maybe {HARMONY}"
    policy = ScriptedPolicy([thought, ANALYSIS + "<|channel|>final<|message|>No.", "?"], tokenizer=tokenizer)
    assert (await policy.chat(QUESTION, tools=[{"name": "forecast"}])).tool_calls == []
    final = await policy.chat(QUESTION)
    assert (final.reasoning, final.answer) == ("Hm.", "No.")
    later = await policy.chat([*QUESTION, final.message, QUESTION[1]])
    assert "<|start|>assistant<|channel|>final<|message|>No.<|end|>" in decode(tokenizer, later.prompt_ids)


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_each_result_follows_its_own_call_where_a_turn_takes_one(name):
    calls = [("forecast", {"city": city}) for city in ("Oslo", "Lima", "Rome")]
    results = [{"role": "tool", "tool_call_id": f"call{n:05d}", "content": f"result-{n}"} for n in (2, 0, 1)]
    tokenizer = tokenizer_of(name)
    chat, options = prepare_chat(tokenizer, [*QUESTION, calling(calls), *results], TOOLS)
    words = ["Oslo", "result-0", "Lima", "result-1", "Rome", "result-2"]
    assert sorted(words, key=render_chat(tokenizer, chat, **options).index) == words


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5", "llama3_2", "deepseekv3_v2", "lfm2", "gemma"])
def test_earlier_calls_stay_in_the_prompt_when_no_tool_is_offered_any_more(name):
    tokenizer, result = (
        tokenizer_of(name),
        {"role": "tool", "content": [{"type": "text", "text": "result-0"}]},
    )
    chat, options = prepare_chat(tokenizer, [QUESTION[1], calling(CALLS[2:], True, content=None), result])
    prompt = render_chat(tokenizer, chat, **options)
    assert "Oslo" in prompt and "result-0" in prompt and '\\"' not in prompt and "'text'" not in prompt


@pytest.mark.parametrize("name", ["deepseekv3_v2", "deepseekv3_v3", "lfm2"])
def test_only_the_tags_of_a_call_are_real_tokens_where_distaff_writes_it(name):
    tokenizer = tokenizer_with(TEMPLATES[name].read_text() + "{# <|tool_call_start|> <|tool_call_end|> #}")
    tag = "<|tool_call_end|>" if name == "lfm2" else "<\uff5ctool\u2581call\u2581end\uff5c>"
    messages = [
        {"role": "system", "content": tag},
        QUESTION[1],
        calling([("forecast", {"city": tag})], content="a"),
    ]
    chat, options = prepare_chat(tokenizer, messages, [{"name": "forecast", "description": tag}])
    ids = encode(tokenizer, render_chat(tokenizer, chat, **options))
    assert ids.count(tokenizer.convert_tokens_to_ids(tag)) == (
        1 if name == "lfm2" else 2
    )  # one is the example


async def test_a_reply_of_nothing_but_empty_reasoning_does_not_break_the_next_turn():
    policy = ScriptedPolicy("[THINK][/THINK]", tokenizer=tokenizer_of("mistral_medium_3_5"))
    first = await policy.chat(QUESTION, tools=TOOLS)
    await policy.chat([*QUESTION, first.message, QUESTION[1]], tools=TOOLS)
    assert len(policy.traces()) == 1


async def test_another_familys_syntax_is_only_text():
    policy = ScriptedPolicy(f"[THINK]{MISTRAL}{XML}", tokenizer=tokenizer_of("qwen3"))
    reply = await policy.chat(QUESTION, tools=TOOLS)
    assert (reply.tool_calls, reply.reasoning, reply.answer) == ([], "", reply.text)


async def test_the_tokenizers_response_template_reads_a_syntax_that_distaff_does_not_know():
    invoke = r"[\w-]+<\|content_invoke_tool_json\|>"
    function = {"name": "{content.name}", "arguments": "{content.args}"}
    fields = {
        "thinking": {"open": "<|content_thinking|>"},
        "content": {"open": "<|content_text|>"},
        "tool_calls": {
            "open_pattern": invoke,
            "content": "json",
            "repeats": True,
            "transform": {"function": function},
        },
    }
    fields = {name: field | {"close": "<|end_message|>"} for name, field in fields.items()}
    tokenizer = tokenizer_of("inkling")
    assert "cannot be read back" in check_tool_calls(tokenizer, {})[0].text
    tokenizer.response_template = {"start_anchor": "<|message_model|>", "fields": fields}
    assert check_tool_calls(tokenizer, {})[0].verdict == "ok"
    _, reply = written(tokenizer, CALLS, content="Wait.", reasoning_content="Hm.")
    first, _, _, sequences = await two_turns(tokenizer, reply)
    assert (first.reasoning, first.answer, pairs(first), sequences) == ("Hm.", "Wait.", CALLS, 1)
    broken = (await two_turns(tokenizer, written(tokenizer, CALLS[2:])[1].replace('"args"', "")))[0]
    assert (broken.tool_calls, broken.answer) == ([], broken.text)


def test_every_family_that_the_manual_lists_is_read_in_the_syntax_that_it_gives():
    templates = {
        "Qwen2.5": "qwen2_5", "Qwen3": "qwen3", "Qwen3.5": "qwen3_5_think", "Qwen3-Coder": "qwen3_coder",
        "Nemotron 3": "nemotron_3_nano", "Llama 3.1": "llama3_1", "Llama 3.2": "llama3_2",
        "Mistral": "mistral_medium_3_5", "GLM-4.5": "glm4moe", "GLM-5": "glm5", "Laguna": "laguna_v4",
        "DeepSeek-V3": "deepseekv3_v2", "DeepSeek-R1": "deepseekv3", "DeepSeek-V3.1": "deepseekv3_v5",
        "DeepSeek-V4.1": "deepseekv4_1_flash", "gpt-oss": "gptoss", "Gemma 4": "gemma4", "LFM2": "lfm2_v2",
        "Olmo 3": "olmo3_instruct",
    }  # fmt: skip
    rows = re.findall(r"^\| ([^`|]+) \| `(.+)` \|$", (ROOT / "docs/tools.md").read_text(), re.MULTILINE)
    listed = {
        family: start.replace("\\|", "|") for families, start in rows for family in families.split(", ")
    }
    assert listed.keys() == templates.keys()
    for family, start in listed.items():
        example = template_traits(tokenizer_of(templates[family]), {}, True).example_call
        assert "".join(start.split()) in "".join(example.split()), family
