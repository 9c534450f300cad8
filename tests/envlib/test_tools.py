"""Several turns, tools and agents. Whatever the template does, the trained tokens are the sampled ones."""

import asyncio
import json

import httpx
import openai
import pytest

from envlib import BaseEnv, BaseEnvConfig, DistaffError, Episode, Policy, ScriptedPolicy, render_chat
from envlib.policy import template_traits
from envlib.policy.literals import parse_by_schema
from envlib.policy.prompts import prepare_chat
from envlib.policy.tools import parse_tool_calls
from tests.servers import client_for, proxy
from tests.support import group_from, runner_for, save_tiny, scripted, tiny_tokenizer

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
# This template removes the reasoning from earlier turns, and writes tool calls in its own way.
REWRITING = (
    "{% if tools %}<start>system\n{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls or [] %}CALL {{ c.function.arguments.a }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """


def env_of(rollout):
    return type("Env", (BaseEnv,), {"tasks": lambda self, split: ["q"], "rollout": staticmethod(rollout)})


def trained(group):
    return [tiny_tokenizer().decode([token for token in mask if token != -100]) for mask in group.masks]


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me see. {CALL}\n{CALL}", "Let me see.", 2),
        ('{"name": "add", "parameters": {"a": 1}}', "", 1),
        (f"<think>{CALL}</think>No.", None, 0),
        (f"<think>{CALL}", None, 0),
        ("<tool_call>{broken}</tool_call> ", None, 0),
        ('<tool_call>{"name": "add", "arguments": 1}</tool_call>', None, 0),
        (f"<tool_call>{CALL}", "<tool_call>", 1),
        ("<tool_call>" * 20_000, None, 0),
    ],
    ids=range(8),
)
def test_calls_are_read_and_all_else_stays_text(text, content, count):
    remaining, calls = parse_tool_calls(text)
    assert remaining == (text if content is None else content)
    assert [(call.name, call.arguments) for call in calls] == [("add", {"a": 1})] * count


@pytest.mark.parametrize("template", [None, REWRITING], ids=["no tools", "rewriting"])
async def test_only_the_models_own_tokens_are_trained_each_after_the_prompt_that_it_saw(tmp_path, template):
    folder, first = save_tiny(tmp_path), f"<think>hm</think>{CALL}"
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)

    async def rollout(task, policy):
        chat = [{"role": "user", "content": task}]
        while (completion := await policy.chat(chat, tools=[add])).tool_calls:
            chat += [completion.message, *(call.result("RESULT") for call in completion.tool_calls)]
        return Episode(reward=1)

    with scripted(folder, lambda prompt: "two" if "RESULT" in prompt else first) as (url, requests):
        group = await group_from(await runner_for(env_of(rollout), url, group_size=2), 0)
    assert trained(group) == ([first, "two"] if template else [first + "two"]) * 2
    prompts = [request["prompt"] for request in requests]
    for tokens, mask in zip(group.tokens, group.masks, strict=True):
        starts = [n for n in range(1, len(mask)) if mask[n - 1] == -100 != mask[n]]
        assert all(tokens[:start] in prompts for start in starts)
    last = tiny_tokenizer().decode(prompts[-1])
    assert "Add one." in last and ("hm" not in last and "CALL 1" in last if template else CALL in last)


async def test_an_agents_calls_through_the_url_are_one_episode_at_the_runs_temperature(tiny_folder):
    def agent(url):
        client, chat = (
            openai.OpenAI(base_url=url, api_key="x"),
            [{"role": "user", "content": [{"type": "text", "text": "q"}]}],
        )
        request_fields = {
            "model": client.models.list().data[0].id,
            "tools": [{"type": "function", "function": {"name": "add"}}],
        }
        (choice,) = client.chat.completions.create(
            messages=chat, temperature=0, top_p=0.1, **request_fields
        ).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"a": 1})
        chat += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "RESULT"}]
        chunks = client.chat.completions.create(messages=chat, stream=True, **request_fields)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    async def rollout(task, policy):
        async with policy.endpoint() as url:
            return Episode(reward=float(await asyncio.to_thread(agent, url) == "two"))

    with scripted(tiny_folder, lambda prompt: "two" if "RESULT" in prompt else CALL) as (url, requests):
        group = await group_from(await runner_for(env_of(rollout), url, group_size=8), 0)
    assert (group.errors, group.scores, trained(group)) == ([], [1] * 8, [CALL + "two"] * 8)
    assert {(request["temperature"], request["top_p"]) for request in requests} == {(0.7, 1)}


async def test_a_failure_that_an_agent_swallows_is_still_an_error(inference_url):
    async def rollout(task, policy):
        async with policy.endpoint() as url, openai.AsyncOpenAI(base_url=url, api_key="x") as client:
            await client.completions.create(model="m", prompt="short", max_tokens=2)
            with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
                await client.completions.create(model="m", prompt="long " * 3000)
            with pytest.raises(openai.NotFoundError):
                await client.with_options(base_url=url.rsplit("/", 2)[0] + "/v1").models.list()
            return Episode(reward=0)

    group = await group_from(await runner_for(env_of(rollout), inference_url, group_size=2), 0)
    assert (group.scores, [error.partition(":")[0] for error in group.errors]) == ([], ["PromptTooLong"] * 2)


async def test_a_scripted_policy_needs_no_model():
    policy = ScriptedPolicy([CALL, "yes STOP no"], training=False)
    assert (await policy.chat("q", tools=[add])).tool_calls[0].name == "add"
    completion = await policy.chat("again", prefill="Well, ", stop=" STOP")
    assert (completion.text, completion.message["content"], policy.prompts[1][0]["content"]) == (
        "yes",
        "Well, yes",
        "again",
    )
    with pytest.raises(Exception, match="the script has 2 completions"):
        await policy.complete("more")


XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
# This template opens the reasoning in the prompt, and takes it back in a field of its own.
THINKING = (
    "{{ tools | tojson if tools }}{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n<think>\n{% endif %}"
)


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "text",
    [
        XML,
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]',
        '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1}',
        '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1}}',
        "<|python_tag|>add.call(a=1)",
        "<|tool_call_start|>[add(a=1)]<|tool_call_end|>",
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}<|call|>',
    ],
)
async def test_a_policy_without_a_tokenizer_reads_every_syntax_but_only_if_it_offers_tools(text):
    policy = ScriptedPolicy(text)
    reply = await policy.chat("q", tools=[add])
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", {"a": 1})]
    assert (reply.answer, reply.content, (await policy.chat("q")).tool_calls) == ("", "", [])
    await policy.chat([reply.message, reply.tool_calls[0].result("é")], tools=[add])
    assert [message["content"] for message in policy.prompts[-1][1:]] == [
        text,
        "<tool_response>é</tool_response>",
    ]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (" 4\n", "", "4"),
        ("<think>\n2 + 2\n</think>\n\n4", "2 + 2", "4"),
        ("2 + 2</think>4", "2 + 2", "4"),
        ("<think>It is 4, or", "It is 4, or", ""),
        ("<think>a</think>4<think>b</think>", "a\nb", "4"),
        ("[THINK]2 + 2[/THINK]4", "2 + 2", "4"),
        (
            "<|channel|>analysis<|message|>2 + 2<|end|><|start|>assistant<|channel|>final<|message|>4",
            "2 + 2",
            "4",
        ),
        ("<|channel|>analysis<|message|>2 + 2<|end|><|start|>assistant<|channel|>fin", "2 + 2", ""),
    ],
)
async def test_a_reply_gives_its_reasoning_and_its_answer_apart(text, reasoning, answer):
    policy = ScriptedPolicy(text)
    for reply in (await policy.chat("q"), await policy.chat("q", tools=[add]), await policy.complete("q")):
        assert (reply.reasoning, reply.answer, reply.message["content"]) == (reasoning, answer, text)


async def test_the_prompt_or_a_prefill_can_open_or_close_the_reasoning():
    policy = ScriptedPolicy("4", tokenizer=tokenizer_with(THINKING))
    replies = [await policy.chat("q"), await policy.chat("q", prefill="Hm</think>It is ")]
    replies += [await policy.complete("q<think>"), await ScriptedPolicy("4").chat("q", prefill="<think>")]
    assert [(one.reasoning, one.answer) for one in replies] == [
        ("4", ""),
        ("Hm", "It is 4"),
        ("4", ""),
        ("4", ""),
    ]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "integer"}, "three", "three"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"type": ["string", "array"]}, r"['\x1b\U0001f600', 'it\'s', '\d']", ["\x1b😀", "it's", "\\d"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, '"quoted"', '"quoted"'),
        (None, '{"b": 1}', {"b": 1}),
    ],
)
def test_bare_text_gets_the_type_that_the_schema_allows(schema, text, value):
    parsed = parse_by_schema(text, "a", {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}})
    assert (parsed, type(parsed)) == (value, type(value))


async def test_a_call_ends_at_a_stop_string_only_if_the_model_wrote_it(tiny_folder):
    replies = [CALL + " more", CALL.removesuffix("</tool_call>") + "<end>"]
    with scripted(tiny_folder, lambda prompt: replies.pop(0)) as (url, _):
        policy = Policy(client_for(url), tiny_tokenizer(), BaseEnvConfig(), training=True, seed="")
        stopped, ended = [await policy.chat("q", tools=[add], stop=["x", "</tool_call>"]) for _ in range(2)]
    assert (len(stopped.tool_calls), stopped.text == ended.text, ended.tool_calls) == (1, True, [])


async def test_a_service_that_returns_only_text_may_leave_out_the_reasoning(inference_url):
    async def hosted(path, body, forward):
        if path == "/v1/chat/completions":
            return {"choices": [{"message": {"content": CALL + " more"}, "finish_reason": "stop"}]}

    with proxy(inference_url, hosted) as url:
        for tokenizer in (None, tokenizer_with(THINKING)):
            policy = Policy(
                client_for(url, retokenize=True), tokenizer, BaseEnvConfig(), training=False, seed=""
            )
            assert len((await policy.chat("q", tools=[add], stop="</tool_call>")).tool_calls) == 1


async def test_no_two_calls_of_a_chat_share_an_id_and_the_models_own_is_kept():
    own = '[TOOL_CALLS][{"name": "add", "arguments": {}, "id": "abcdefghi"}]'
    policy, chat, ids = ScriptedPolicy([CALL * 2, CALL, own, own]), [], []
    for _ in range(4):
        chat.append((reply := await policy.chat(chat, tools=[add])).message)
        ids += [call.id for call in reply.tool_calls]
    assert ids == ["call00000", "call00001", "call00002", "abcdefghi", "call00003"]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_gets_the_reasoning_apart_and_its_turns_form_one_sequence(stream):
    replies = [f"Hm.\n</think>\nWait. {XML}", "So.\n</think>\n two", f"Or {XML}"]
    policy = ScriptedPolicy(replies, tokenizer=tokenizer_with(THINKING))
    tools, chat = [{"type": "function", "function": {"name": "add"}}], [{"role": "user", "content": "q"}]

    async def ask(client):
        if not stream:
            return (await client.chat.completions.create(model="m", messages=chat, tools=tools)).choices[0]
        async with client.chat.completions.stream(model="m", messages=chat, tools=tools) as events:
            return (await events.get_final_completion()).choices[0]

    async with policy.endpoint() as url, openai.AsyncOpenAI(base_url=url, api_key="x") as client:
        first = await ask(client)
        (call,) = first.message.tool_calls
        chat += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
        second = await ask(client)
        chat += [second.message, {"role": "user", "content": "Again."}]
        third = await ask(client)
    said = [
        (one.message.reasoning_content, one.message.content, one.finish_reason)
        for one in (first, second, third)
    ]
    assert said == [("Hm.", "Wait.", "tool_calls"), ("So.", "two", "stop"), (f"Or {XML}", "", "stop")]
    assert (first.message.reasoning, json.loads(call.function.arguments)) == ("Hm.", {"a": 1})
    assert len(policy.traces()) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"content": [{"type": "image"}]},
        {"content": [{"video": "a.mp4"}]},
        {"content": [{"type": "input_audio", "input_audio": {}}]},
        {"content": [{"type": "file", "file": {}}]},
        {"role": "tool", "content": [{"type": "image", "data": ""}]},
        {"content": "q", "images": ["a.png"]},
    ],
)
async def test_images_audio_and_video_are_refused_before_anything_is_sampled(fields):
    chat = [{"role": "system", "content": "s"}, {"role": "user"} | fields]
    for tokenizer in (None, tiny_tokenizer()):
        policy = ScriptedPolicy([], tokenizer=tokenizer)
        with pytest.raises(DistaffError, match=r"messages\[1\] has input of the type .* text only"):
            await policy.chat(chat)
    with pytest.raises(DistaffError, match="text only"):
        async with policy.endpoint() as url, httpx.AsyncClient() as http:
            response = await http.post(f"{url}/chat/completions", json={"messages": chat})
    assert (response.status_code, "text only" in response.text, policy.prompts) == (400, True, [])


def test_rows_for_supervised_training_lose_nothing_in_a_template_that_has_only_content():
    call = {"function": {"name": "add", "arguments": '{"a": "\\u00e9"}'}}
    rows = [
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": {"image": "é.png"}},
    ]
    chat, options = prepare_chat(tokenizer := tiny_tokenizer(), rows, [add])
    assert chat[2]["weight"] == 0
    assert render_chat(tokenizer, chat, **options).partition("<end>")[2] == (
        "<start>user\nq<end><start>assistant\n<think>\nHm.\n</think>\n\n"
        '<tool_call>{"name": "add", "arguments": {"a": "é"}}</tool_call><end>'
        '<start>user\n<tool_response>{"image": "é.png"}</tool_response><end><start>assistant\n'
    )
    call["function"]["arguments"] = "{broken"
    with pytest.raises(DistaffError, match="arguments that are a JSON object"):
        prepare_chat(tokenizer, rows)


async def test_a_template_is_probed_once_and_never_for_an_environment_without_tools(monkeypatch):
    probes, probe = [], template_traits._Probe.traits
    monkeypatch.setattr(template_traits._Probe, "traits", lambda self: probes.append(1) or probe(self))
    policy, chat = ScriptedPolicy("Hm.</think>4", tokenizer=tokenizer_with(THINKING)), []
    for tools, count in [((), 0), ((), 0), ([add], 1), ([add], 1)]:
        chat.append({"role": "user", "content": "q"})
        chat.append((await policy.chat(chat, tools=tools)).message)
        assert len(probes) == count
