"""Sequences with a long common prefix store it once, and sample what they would sample alone."""

import random

import pytest
import torch

from modellib.attention import enable_packed_attention
from modellib.attention_window import FULL_ATTENTION
from server.inference import cache as cache_module
from server.inference.cache import KVCache
from server.inference.forward import cached_logits
from server.inference.recurrent import cache as hybrid_module
from server.inference.recurrent.cache import HybridCache
from server.inference.sequence import SamplingParams, Sequence
from tests.support import HYBRID, VOCAB, tiny_model

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, keys and values, key heads, width, fp32


def packed_model(kind="llama", **changes):
    model = tiny_model(kind, **changes)
    assert enable_packed_attention(model) is None
    return model


def sequence_of(prompt, max_tokens=10):
    return Sequence(0, prompt, SamplingParams(max_tokens=max_tokens), 0, None, None)


@torch.inference_mode()
def step(model, cache):
    """Run one forward pass. Return each slot's tokens from before it, and its logits."""
    before, logits = [list(slot.sequence.ids) for slot in cache.slots], cached_logits(model, cache)
    cache.advance()
    for slot, slot_logits in zip(cache.slots, logits, strict=True):
        slot.sequence.ids.append(int(slot_logits.argmax()))
    return zip(before, logits, strict=True)


def stored_tokens(cache):
    owners = [*cache.slots, *cache._prefix_cache]
    holders = [cache._layers, *(cached.layers for cached in cache._prefix_cache)]
    holders += [prefix.layers for prefix in {owner.prefix for owner in owners} if prefix]
    tensors = [tensor for layers in holders for pair in layers.values() for tensor in pair]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors) // TOKEN_BYTES


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "changes", "dtype", "tolerance"),
    [
        ("llama", {}, torch.float32, 1e-4),
        ("gemma3_text", {"sliding_window": 9}, torch.float32, 1e-4),
        ("llama", {}, torch.bfloat16, 0.15),
        ("gpt_oss", {"sliding_window": 9}, torch.float32, 1e-4),
        ("gemma2", {"sliding_window": 9}, torch.float32, 1e-4),
        ("lfm2", {}, torch.float32, 1e-4),
    ],
)
def test_logits_are_those_of_each_sequence_alone(kind, changes, dtype, tolerance, seed, monkeypatch):
    monkeypatch.setattr(cache_module, "MIN_SHARED_TOKENS", 4)
    monkeypatch.setattr(hybrid_module, "MIN_SAVED_TOKENS", 6)
    model, stock = packed_model(kind, **changes).to(dtype), tiny_model(kind, **changes)
    cache = (HybridCache if kind in HYBRID else KVCache)(2**24, FULL_ATTENTION, share=True)
    rng = random.Random(seed)
    texts, most_prefixes, partly_used = [rng.choices(range(2, VOCAB), k=20) for _ in range(2)], 0, False
    for _ in range(25):
        for _ in range(rng.choice([1, 4] if len(cache.slots) < 4 else [0, 0, 2])):
            # It branches off an earlier prompt or completion, which may be new, running or finished.
            text = rng.choice(texts)
            length = rng.choice([len(text), rng.randint(1, len(text))])
            prompt = text[:length] + rng.choices(range(2, VOCAB), k=rng.choice([0, 1, 7]))
            following = rng.choice([None, None, sequence_of(prompt[: rng.randint(1, len(prompt))])])
            texts.append(cache.add(sequence_of(prompt, rng.randint(1, 8)), following).sequence.ids)
        most_prefixes = max(most_prefixes, len({slot.prefix for slot in cache.slots} - {None}))
        partly_used |= any(slot.prefix and slot.start < slot.prefix.length for slot in cache.slots)
        for ids, logits in step(model, cache):
            expected = stock(torch.tensor([ids])).logits[0, -1]
            torch.testing.assert_close(logits.float(), expected, atol=tolerance, rtol=0)
        for index, slot in reversed(list(enumerate(cache.slots))):
            if len(slot.sequence.ids) == slot.sequence.max_length:
                torch.inference_mode()(cache.remove)(index)
    assert most_prefixes > 1
    assert partly_used


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_group_stores_its_prompt_once_while_it_runs_and_afterwards(one_by_one):
    model, cache = packed_model(), KVCache(2**24, FULL_ATTENTION, share=True)
    prompt = random.Random(0).choices(range(2, VOCAB), k=1000)
    for _ in range(8):
        cache.add(sequence_of(prompt))
        if one_by_one:
            step(model, cache)
    step(model, cache)
    assert 1000 < stored_tokens(cache) < 1200
    for _ in range(8):
        torch.inference_mode()(cache.remove)(0)
    assert len(cache._prefix_cache) == 8
    assert 1000 < stored_tokens(cache) < 1200


@pytest.mark.parametrize(("share", "admitted"), [(False, 2), (True, 16)])
def test_the_budget_counts_a_shared_prompt_once(share, admitted):
    model, rng = packed_model(), random.Random(0)
    cache = KVCache(3000 * TOKEN_BYTES, FULL_ATTENTION, share)
    cache.add(sequence_of([5]))  # the cache learns a token's size from its first forward pass
    step(model, cache)
    cache.clear()
    prompts = [rng.choices(range(2, VOCAB), k=1000) for _ in range(3)]
    waiting = [sequence_of(prompt) for prompt in prompts for _ in range(8)]
    while cache.fits(*waiting[:2]):
        cache.add(waiting.pop(0), waiting[0])
    step(model, cache)
    assert len(cache.slots) == admitted
    assert stored_tokens(cache) <= 3000 * (1 - cache_module.PREFIX_CACHE_FRACTION)
