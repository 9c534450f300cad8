"""A hybrid model computes a shared prompt once, and samples what each sequence would sample alone."""

import math
import queue
import random

import pytest
import torch

from envlib.config import TrainerConfig
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from server.inference.recurrent.cache import HybridCache
from server.inference.sequence import SamplingParams, Sequence
from tests.server.inference.test_engine import TOKENIZER, generate, ids_of, mixed_requests
from tests.server.inference.test_engine import start as start
from tests.server.inference.test_shared_prefixes import packed_model, sequence_of, step
from tests.support import HYBRID, VOCAB, plain_logprobs, tiny_model, tuned_model
from trainer.learner import Learner
from trainer.model.lora import add_adapter, save_adapter

KIND = "qwen3_5_text"


def random_ids(count, seed):
    return random.Random(seed).choices(range(2, VOCAB), k=count)


def assert_sampled_from(model, prompts, deltas):
    for prompt, delta in zip(prompts, deltas, strict=True):
        expected = plain_logprobs(model, prompt, ids_of(delta), 1).tolist()
        assert [token.logprob for token in delta.tokens] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", HYBRID)
@pytest.mark.parametrize("arrival", ["together", "two at a time", "one by one"])
def test_a_group_computes_its_prompt_once(start, kind, arrival):
    engine = start(tuned_model(kind), max_sequences=2 if arrival == "two at a time" else 8)
    prompts, lengths = [random_ids(300, 0)] * 4, [3, 6, 2, 4]
    if arrival == "one by one":
        deltas = [generate(engine, prompts[:1], [length], seed=length)[0] for length in lengths]
    else:
        deltas = generate(engine, prompts, lengths)
    assert engine.computed_tokens == 299 + sum(lengths)
    assert [delta.cached_tokens for delta in deltas] == [0, 299, 299, 299]
    assert_sampled_from(tiny_model(kind), prompts, deltas)


def test_the_next_turn_continues_from_the_end_of_the_completion(start):
    engine, prompt = start(tuned_model(KIND)), random_ids(50, 0)
    first, _ = generate(engine, [prompt, [5]], [7, 12])
    prompt += [*ids_of(first), 8, 9]
    (second,) = generate(engine, [prompt], [4])
    assert second.cached_tokens == 56
    assert_sampled_from(tiny_model(KIND), [prompt], [second])


@pytest.mark.parametrize(("together", "cached"), [(True, [0, 100, 100, 100]), (False, [0, 0, 100, 100])])
def test_prompts_that_fork_share_what_comes_before_the_fork(start, together, cached):
    engine, prompts = start(tuned_model(KIND)), [[*random_ids(100, 0), 2 + n, 7, 8] for n in range(4)]
    batches = [prompts] if together else [[prompt] for prompt in prompts]
    deltas = [delta for batch in batches for delta in generate(engine, batch, [3] * len(batch))]
    assert [delta.cached_tokens for delta in deltas] == cached
    assert_sampled_from(tiny_model(KIND), prompts, deltas)


def test_after_a_weight_update_a_running_group_computes_its_prompt_once_more(start, tmp_path):
    new, prompt, inbox = tiny_model(KIND, seed=1), random_ids(300, 0), queue.Queue()
    new.save_pretrained(tmp_path)
    engine = start(tuned_model(KIND))

    def update_after_five(delta):
        inbox.put(delta)
        if (delta.index, delta.start) == (0, 4):
            engine.load(tmp_path)

    sampling = SamplingParams(max_tokens=8)
    engine.submit([Sequence(n, prompt, sampling, n, TOKENIZER, update_after_five, 1) for n in range(4)])
    deltas = [inbox.get(timeout=60) for _ in range(4 * 8)]
    assert engine.computed_tokens == (299 + 4 * 5) + (299 + 4 * 8)
    for index in range(4):
        tokens = [delta.tokens[0] for delta in deltas if delta.index == index]
        before, after = (
            plain_logprobs(model, prompt, [token.id for token in tokens], 1).tolist()
            for model in (tiny_model(KIND), new)
        )
        assert [token.logprob for token in tokens] == pytest.approx(before[:5] + after[5:], abs=1e-4)


def test_aborted_completions_that_come_back_one_by_one_compute_their_prompt_once(start):
    engine, prompt, inbox = start(tuned_model(KIND)), random_ids(300, 0), queue.Queue()
    generate(engine, [prompt], [2])
    engine.pause("abort").result()
    engine.resume().result()
    prompts, deltas = [prompt + random_ids(count, count) for count in (40, 9, 0, 25)], []
    for continued in prompts:
        sequence = Sequence(0, continued, SamplingParams(max_tokens=3), 0, TOKENIZER, inbox.put)
        sequence.skip_draws(len(continued) - len(prompt))
        engine.submit([sequence])
        deltas.append(inbox.get(timeout=60))
    assert [delta.cached_tokens for delta in deltas] == [0, 299, 299, 299]
    assert_sampled_from(tiny_model(KIND), prompts, deltas)


@pytest.mark.parametrize("kind", HYBRID)
def test_an_adapter_computes_the_prompt_once_and_shares_no_state_with_the_base_model(start, kind, tmp_path):
    adapted, prompts = tiny_model(kind), [random_ids(60, 0)] * 3
    add_adapter(adapted, TrainerConfig(lora_rank=2), "tiny", 0)
    weights = {name: p.data.normal_(std=0.05) for name, p in adapted.named_parameters() if p.requires_grad}
    save_adapter(adapted, weights, tmp_path)
    engine = start(tuned_model(kind))
    engine.load_adapter("new", tmp_path).result()
    for model, adapter in [(tiny_model(kind), None), (adapted, engine.adapters.named["new"])] * 2:
        deltas = generate(engine, prompts, [3] * 3, adapter=adapter)
        assert [delta.cached_tokens for delta in deltas] == [0, 59, 59]
        assert_sampled_from(model, prompts, deltas)


def test_states_and_snapshots_count_towards_the_budget(start):
    """The states of this model take as much memory as the keys and values of 500 tokens."""
    shape, budget, sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}, 3_000_000, []
    model = tuned_model(KIND, **shape)
    engine = start(model, cache_bytes=budget)
    cache = engine._cache

    def measure(*_):
        owners = [*cache.slots, *cache._prefix_cache]
        holders = [cache.states, *(snapshot.states for owner in owners for snapshot in owner.snapshots)]
        tensors = [state for states in holders for state in states.values()]
        layers = [cache._layers, *(cached.layers for cached in cache._prefix_cache)]
        tensors += [block for pairs in layers for pair in pairs.values() for block in pair]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        sizes.append(sum(storage.nbytes() for storage in storages.values()))

    model.lm_head.register_forward_hook(measure)
    prompts = [random_ids(12, seed) for seed in range(24)]
    deltas = generate(engine, prompts, [2 + seed % 3 for seed in range(24)])
    assert budget / 2 < max(sizes) <= budget
    assert_sampled_from(tiny_model(KIND, **shape), prompts, deltas)


@pytest.mark.parametrize("kind", HYBRID)
def test_a_recurrent_layer_decodes_with_the_same_work_after_any_number_of_tokens(kind):
    model = packed_model(kind, layer_types=HYBRID[kind]["layer_types"][:1] * 3)

    def operations(prompt_length):
        cache = HybridCache(2**24, FULL_ATTENTION)
        cache.add(sequence_of(random_ids(prompt_length, 0)))
        step(model, cache)
        with torch.profiler.profile(record_shapes=True) as record:
            step(model, cache)
        return sum(math.prod(shape) for event in record.events() for shape in event.input_shapes)

    assert operations(600) == operations(10) > 0


@pytest.mark.parametrize("kind", ["lfm2", "gpt_oss", "gemma2"])
def test_with_a_sliding_window_the_trainer_agrees(start, kind):
    window, (prompts, lengths) = AttentionWindow(8, sinks=4), mixed_requests()
    engine = start(tuned_model(kind), max_sequences=5, window=window)
    trainer = Learner(tuned_model(kind), TrainerConfig(), attention_window=window)
    for _ in range(2):  # the second batch continues the completions of the first, which are cached
        deltas = generate(engine, prompts, [window.size + length for length in lengths])
        for prompt, delta in zip(prompts, deltas, strict=True):
            sampled = pytest.approx([token.logprob for token in delta.tokens], abs=1e-4)
            assert trainer.compute_logprobs(prompt + ids_of(delta), len(prompt), 1) == sampled
        prompts = [prompt + ids_of(delta) + [7] for prompt, delta in zip(prompts, deltas, strict=True)]
