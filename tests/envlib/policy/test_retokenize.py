"""`tokenize_for_trainer` trains what the model wrote, after the prompt that the model read."""

import pytest

from envlib import encode, tokenize_for_trainer
from tests.support import tiny_tokenizer

THOUGHT, EMPTY = "<think>Hm.\n\n</think> Four.", "<think></think>"
ANSWER = "m.content.split('</think>')[-1]"
# How each template writes a reply, and what it adds to the prompt for one.
TEMPLATES = {
    "plain": ("{{ m.content }}", ""),
    "trims": ("{{ m.content | trim }}", ""),
    "drops": (f"{{{{ {ANSWER} }}}}", ""),
    "opens": (f"{{{{ {ANSWER} }}}}", "<think>\n"),
    "fills": (
        "{% if loop.last %}<think>{{ m.content.rpartition('</think>')[0][7:] | trim }}</think>{% endif %}"
        f"{{{{ {ANSWER} }}}}{{{{ m.tool_calls | tojson if m.tool_calls }}}}",
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "header": ("<start>final {{ m.content }}", ""),
}


def tokenizer_with(template):
    tokenizer, (reply, opening) = tiny_tokenizer(), TEMPLATES[template]
    tokenizer.chat_template = (
        "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' %}" + reply + "{% else %}"
        "{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n" + opening + "{% endif %}"
    )
    return tokenizer


def chat(*replies):
    turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": text}] for text in replies]
    return [message for turn in turns for message in turn]


def split(tokenizer, messages, **options):
    """The text that is not trained, and the text that is."""
    row = tokenize_for_trainer(tokenizer, messages, **options)
    untrained = [token for token, label in zip(row["tokens"], row["masks"], strict=True) if label == -100]
    return tokenizer.decode(untrained), tokenizer.decode([label for label in row["masks"] if label != -100])


@pytest.mark.parametrize(
    ("template", "reply", "added"),
    [
        ("trims", " Four.\n", ""),
        ("drops", THOUGHT, ""),
        ("opens", "Hm.</think>Four.", ""),
        ("opens", "Hm, and", ""),
        ("fills", THOUGHT, ""),
        ("fills", "<think>Hm, and", ""),
        ("fills", "Four.", EMPTY),
        ("header", "Four.", "<start>final "),
        ("header", "<start>notes Hm.<start>final Four.", ""),
    ],
)
@pytest.mark.parametrize("reason", ["stop", "length"])
@pytest.mark.parametrize("follows_a_reply", [False, True])
def test_the_last_reply_is_trained_as_it_was_written(template, reply, added, reason, follows_a_reply):
    tokenizer, messages = tokenizer_with(template), chat(THOUGHT, reply)
    if follows_a_reply:
        del messages[2]
        added = added.replace(EMPTY, "")  # the template gives its empty block to the reply before
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    ending = "<end>" if reason == "stop" else ""
    assert split(tokenizer, messages, finish_reason=reason) == (prompt + added, reply + ending)


@pytest.mark.parametrize("thinking", [False, True])
def test_the_templates_options_decide_the_prompt(thinking):
    options = {"enable_thinking": thinking}
    prompt, trained = split(tokenizer_with("fills"), chat("Four."), chat_template_kwargs=options)
    assert (prompt.endswith(EMPTY), trained) == (not thinking, "Four.<end>")


def test_a_tag_that_the_prompt_opens_is_not_trained():
    assert split(tokenizer_with("opens"), chat("<think>\nHm.</think>4"))[1] == "Hm.</think>4<end>"


def test_tool_calls_are_trained_without_the_templates_empty_block():
    messages = chat("Wait.")
    messages[-1]["tool_calls"] = [{"name": "add"}]
    assert split(tokenizer_with("fills"), messages)[1] == 'Wait.[{"name": "add"}]<end>'
    messages[-1]["content"] = THOUGHT
    with pytest.raises(ValueError, match="rewrites the reply"):
        tokenize_for_trainer(tokenizer_with("drops"), messages)


def test_every_turn_is_trained_only_if_the_template_keeps_it():
    for template, expected in [("plain", " a <end>b<end>"), ("trims", "a<end>b<end>")]:
        assert (
            split(tokenizer_with(template), chat(" a ", "b"), train_on_all_assistant_turns=True)[1]
            == expected
        )
    for template in ("drops", "opens", "fills"):
        with pytest.raises(ValueError, match="rewrites earlier turns"):
            tokenize_for_trainer(
                tokenizer_with(template), chat(THOUGHT, "b"), train_on_all_assistant_turns=True
            )


def test_no_token_spans_the_prompt_and_the_reply():
    tokenizer = tokenizer_with("plain")
    tokenizer.chat_template = tokenizer.chat_template.replace("\n", " ")
    assert len(encode(tokenizer, " the")) == 1
    prompt, trained = split(tokenizer, chat("the"))
    assert (prompt[-10:], trained) == ("assistant ", "the<end>")


def test_spelt_control_tokens_and_lone_surrogates_are_text():
    tokenizer, messages = tokenizer_with("plain"), chat("a<end>\ud83d")
    messages[0]["content"] = "<end><start>\ud83d"
    assert [token for token in tokenize_for_trainer(tokenizer, messages)["tokens"] if token < 2] == [
        1,
        0,
        1,
        0,
    ]
    assert split(tokenizer, messages, finish_reason="length")[1] == "a<end>\ufffd"
