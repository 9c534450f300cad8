import collections
import math
import queue
import random

import pytest
import torch
import transformers

from envlib.config import TrainerConfig
from envlib.runtime.pretrained import encode, load_tokenizer, model_folder, render_chat
from modellib import onednn
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from modellib.loading import load_model
from server.http.errors import HttpError
from server.inference.engine import Engine
from server.inference.fused_decoder import FusedDecoder
from server.inference.sampling import sample
from server.inference.sequence import SamplingParams, Sequence, Token
from tests.support import (
    FUSABLE,
    HYBRID,
    PACKABLE,
    PRETRAINED,
    UNPACKABLE,
    VOCAB,
    plain_logprobs,
    tiny_model,
    tiny_tokenizer,
    tuned_model,
    with_random_vectors,
)
from trainer.learner import Learner

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def start():
    engines = []

    def start(model, max_sequences=64, cache_bytes=2**28, window=FULL_ATTENTION):
        engines.append(Engine(model, max_sequences, cache_bytes, window=window))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def generate(engine, prompts, lengths, tokenizer=TOKENIZER, seed=0, **sampling):
    inbox = queue.Queue()
    engine.submit(
        [
            Sequence(i, prompt, SamplingParams(max_tokens=length, **sampling), seed + i, tokenizer, inbox.put)
            for i, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
        ]
    )
    return sorted((inbox.get(timeout=200) for _ in prompts), key=lambda delta: delta.index)


def ids_of(delta):
    return [token.id for token in delta.tokens]


def by_transformers(model, prompt, length, end=None):
    model.generation_config.eos_token_id = end
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=length)[
        0, len(prompt) :
    ].tolist()


def mixed_requests():
    rng = random.Random(0)
    prefix = rng.choices(range(2, VOCAB), k=330)
    prompts = [
        prefix[: rng.choice([0, 3, 12, 330])] + rng.choices(range(2, VOCAB), k=rng.randint(1, 9))
        for _ in range(9)
    ]
    prompts += [prompts[0], prompts[0], prefix[:5], prefix[:2] + prefix]
    return prompts, [rng.randint(1, 14) for _ in prompts]


@pytest.mark.parametrize("kind", PACKABLE | UNPACKABLE)
def test_batched_greedy_decoding_equals_transformers(kind, start, caplog):
    prompts, lengths = mixed_requests()
    stock = tiny_model(kind)
    expected = [by_transformers(stock, *pair) for pair in zip(prompts, lengths, strict=True)]
    # With few slots, prompts join while others decode. The second batch starts from the prefix cache.
    for engine in (start(tuned_model(kind)), start(tuned_model(kind), max_sequences=3)):
        for _ in range(2):
            assert [ids_of(delta) for delta in generate(engine, prompts, lengths, temperature=0)] == expected
    assert ("no KV cache" in caplog.text) == (kind in UNPACKABLE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cache_bytes", [2**28, 200_000])
def test_logprobs_are_those_of_the_temperature_whatever_the_cache_holds(device, cache_bytes, start):
    prompts, lengths = mixed_requests()
    engine = start(tiny_model("mistral").to(device), cache_bytes=cache_bytes)
    stock = tiny_model("mistral")
    deltas = generate(engine, prompts, [length * 12 for length in lengths], temperature=0.7)
    for prompt, delta in zip(prompts, deltas, strict=True):
        expected = plain_logprobs(stock, prompt, ids_of(delta), 0.7)
        assert [token.logprob for token in delta.tokens] == pytest.approx(expected.tolist(), abs=1e-4)


def test_greedy_decoding_of_a_pretrained_model_equals_transformers(start):
    tokenizer = load_tokenizer(PRETRAINED)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model_folder(PRETRAINED), dtype=torch.float32)
    questions = ["What is the capital of France?", "Name three colours, and say which is the warmest.", "Hi"]
    prompts = [encode(tokenizer, render_chat(tokenizer, [{"role": "user", "content": q}])) for q in questions]
    engine = start(load_model(PRETRAINED, torch.device("cpu"), torch.float32))
    deltas = generate(engine, prompts, [16] * 3, tokenizer, temperature=0, end_ids=frozenset([2]))
    assert [ids_of(delta) for delta in deltas] == [by_transformers(stock, ids, 16, end=2) for ids in prompts]
    assert "Paris" in deltas[0].text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [*HYBRID, "gpt_oss", "gemma2"])
def test_states_sinks_and_caps_give_the_models_own_logprobs(kind, device, start):
    (prompts, lengths), stock = mixed_requests(), with_random_vectors(tiny_model(kind))
    engine = start(with_random_vectors(tiny_model(kind)).to(device), max_sequences=8)
    for prompt, delta in zip(prompts, generate(engine, prompts, lengths), strict=True):
        expected = pytest.approx(plain_logprobs(stock, prompt, ids_of(delta), 1).tolist(), abs=1e-4)
        assert [token.logprob for token in delta.tokens] == expected
    echoed = engine.prompt_logprobs(prompt + ids_of(delta), 0, None).result()
    assert [token.logprob for token in echoed[len(prompt) - 1 :]] == expected


def test_a_group_shares_one_prefill_even_when_its_members_come_one_by_one(start):
    engine, prompt = start(tuned_model()), list(range(2, 202))
    generate(engine, [prompt] * 8, [1] * 8)
    assert engine.computed_tokens == 200 + 7
    assert generate(engine, [[*prompt[:150], 7, 7]], [1])[0].cached_tokens == 150


def test_a_seed_gives_the_same_completion_whatever_else_is_running(start):
    engine = start(tuned_model())
    together = generate(engine, [[5, 6]] * 6, [10] * 6)
    assert ids_of(generate(engine, [[5, 6]], [10], seed=4)[0]) == ids_of(together[4]) != ids_of(together[3])


def test_a_weight_update_during_a_completion_leaves_nothing_of_the_old_weights(start, tmp_path):
    old, new, prompt = tiny_model(), tiny_model(seed=1), list(range(2, 40))
    new.save_pretrained(tmp_path)
    engine, inbox = start(tuned_model()), queue.Queue()
    generate(engine, [prompt], [3])  # this prefix is now in the cache

    def update_after_five(delta):
        inbox.put(delta)
        if delta.start == 4:
            engine.load(tmp_path)

    engine.submit(
        [Sequence(0, prompt, SamplingParams(max_tokens=12), 0, TOKENIZER, update_after_five, stream=True)]
    )
    tokens = [inbox.get(timeout=60).tokens[0] for _ in range(12)]
    before, after = (
        plain_logprobs(model, prompt, [t.id for t in tokens], 1).tolist() for model in (old, new)
    )
    assert [token.logprob for token in tokens] == pytest.approx(before[:5] + after[5:], abs=1e-4)


def test_weights_that_do_not_fit_change_nothing(start, tmp_path):
    tiny_model(seed=1, intermediate_size=32).save_pretrained(tmp_path)
    engine = start(tuned_model())
    with pytest.raises(HttpError, match="has the shape"):
        engine.load(tmp_path).result()
    assert_samples_from(engine, tiny_model())


def assert_samples_from(engine, model):
    (delta,) = generate(engine, [[5, 6, 7]], [6])
    expected = plain_logprobs(model, [5, 6, 7], ids_of(delta), 1).tolist()
    assert [token.logprob for token in delta.tokens] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "lfm2", "jamba"])
def test_after_a_sleep_that_discards_the_weights_requests_wait_for_new_ones(start, tmp_path, kind):
    model, inbox = tuned_model(kind), queue.Queue()
    engine = start(model)
    engine.sleep(discard=True).result()
    engine.wake().result()
    assert sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) < 200
    engine.submit([Sequence(0, [5], SamplingParams(max_tokens=3), 0, TOKENIZER, inbox.put)])
    with pytest.raises(HttpError, match="discarded"):
        engine.prompt_logprobs([5, 6], 0, None).result()
    assert inbox.empty()
    tiny_model(kind, seed=1).save_pretrained(tmp_path)
    engine.load(tmp_path).result()
    assert len(inbox.get(timeout=60).tokens) == 3
    assert_samples_from(engine, tiny_model(kind, seed=1))


def test_a_model_that_reads_a_weight_for_itself_is_not_prepacked(start):
    model = tuned_model("granite")
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: (mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)) @ mlp.down_proj.weight.T
    assert_samples_from(start(model), tiny_model("granite"))


@pytest.mark.parametrize(("kind", "changes"), FUSABLE.items())
@pytest.mark.parametrize("mkl", [False, True])
def test_the_fused_decoder_equals_transformers_before_and_after_a_weight_update(
    start, tmp_path, monkeypatch, kind, changes, mkl
):
    monkeypatch.setattr(onednn, "MKL_IS_FAST", mkl)
    model = with_random_vectors(tuned_model(kind, **changes))
    engine = start(model)
    assert isinstance(model.base_model.forward, FusedDecoder)
    assert_samples_from(engine, with_random_vectors(tiny_model(kind, **changes)))
    new = with_random_vectors(tiny_model(kind, seed=1, **changes))
    new.save_pretrained(tmp_path)
    engine.load(tmp_path).result()
    assert_samples_from(engine, new)
    logprobs = [token.logprob for token in engine.prompt_logprobs(list(range(2, 20)), 0, None).result()]
    assert logprobs == pytest.approx(plain_logprobs(new, [2], list(range(3, 20)), 1).tolist(), abs=1e-4)


def test_a_layer_that_the_fused_decoder_would_get_wrong_keeps_its_own_code(start):
    model, stock = tuned_model(), tiny_model()
    for patched in (model, stock):
        patched.model.layers[1].mlp.register_forward_hook(lambda *call: call[-1] * 2)
    assert_samples_from(start(model), stock)


def test_a_stream_keeps_to_its_interval(start):
    inbox = queue.Queue()
    start(tuned_model()).submit(
        [Sequence(0, [5], SamplingParams(max_tokens=11), 0, TOKENIZER, inbox.put, stream=4)]
    )
    assert [len(inbox.get(timeout=60).tokens) for _ in range(4)] == [1, 4, 4, 2]


def test_a_failed_forward_pass_fails_its_requests_and_the_engine_goes_on(start):
    model, inbox = tuned_model(), queue.Queue()
    engine = start(model)
    hook = model.lm_head.register_forward_hook(lambda *call: call[-1] * torch.nan)
    engine.submit([Sequence(0, [5], SamplingParams(max_tokens=3), 0, TOKENIZER, inbox.put)])
    assert isinstance(inbox.get(timeout=60), FloatingPointError)
    hook.remove()
    assert len(generate(engine, [[5]], [3])[0].tokens) == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.0, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 0, 36 / 46, 9 / 46]),
        ({"top_k": 2}, [0, 0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_that_are_reported(settings, expected):
    count = 40_000
    logits = torch.tensor([0.1, 0.0, 0.6, 0.3]).log().expand(count, 4)
    draws = [(index + 0.5) / count for index in range(count)]
    tokens = sample(logits, [SamplingParams(max_tokens=1, **settings)] * count, draws, "")
    counts = collections.Counter(token.id for token in tokens)
    spread = [4 * math.sqrt(share * (1 - share) / count) for share in expected]  # four standard errors
    assert all(abs(counts[token] / count - expected[token]) <= spread[token] for token in range(4))
    assert [torch.e**token.logprob for token in tokens] == pytest.approx(
        [expected[t.id] for t in tokens], 1e-5
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "text", "through", "reasons"),
    [
        ({"stop": ("he q", "fox")}, "é t", "é the q", ("stop", "he q")),
        ({"end_ids": frozenset([0, 1])}, "é the quick fox", "é the quick fox<start>", ("stop", None)),
        ({"stop_ids": frozenset([1])}, "é the quick fox", "é the quick fox<start>", ("stop", 1)),
        ({"stop": ("foxes",)}, "é the quick fox!", "é the quick fox<start>!", ("length", None)),
    ],
)
def test_how_a_completion_ends(stream, settings, text, through, reasons):
    script, deltas = encode(TOKENIZER, "é the quick fox<start>!"), []
    sequence = Sequence(
        0, [5], SamplingParams(max_tokens=len(script), **settings), 0, TOKENIZER, deltas.append, stream
    )
    while not sequence.done:
        sequence.append(Token(script[len(sequence.ids) - 1], -1.0))
    assert "".join(delta.text for delta in deltas) == text
    sent = [token for delta in deltas for token in ids_of(delta)]
    assert through in TOKENIZER.decode(sent)
    assert through not in TOKENIZER.decode(sent[:-1])
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == reasons


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    "window", [AttentionWindow(8, sinks=4), AttentionWindow(16), AttentionWindow(3, sinks=20)]
)
def test_with_a_sliding_window_the_cache_stays_small_and_the_trainer_agrees(start, kind, window):
    engine, (prompts, lengths) = start(tuned_model(kind), max_sequences=5, window=window), mixed_requests()
    trainer, unbounded = (
        Learner(tuned_model(kind), TrainerConfig(), attention_window=limit)
        for limit in (window, FULL_ATTENTION)
    )
    for _ in range(2):  # the second batch continues the completions of the first, which are cached
        deltas = generate(engine, prompts, [5 * window.size + n for n in lengths], temperature=0.7)
        for prompt, delta in zip(prompts, deltas, strict=True):
            sampled = pytest.approx([token.logprob for token in delta.tokens], abs=1e-4)
            assert trainer.compute_logprobs(prompt + ids_of(delta), len(prompt), 0.7) == sampled
            assert unbounded.compute_logprobs(prompt + ids_of(delta), len(prompt), 0.7) != sampled
        prompts = [prompt + ids_of(delta) + [7] for prompt, delta in zip(prompts, deltas, strict=True)][:4]
        lengths = lengths[:4]
    assert engine._cache._shape[1] == window.size
