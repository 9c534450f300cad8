"""The cache of words against the tokenizer itself."""

import functools
from unittest import mock

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from envlib.runtime import word_cache
from envlib.runtime.pretrained import encode, load_tokenizer
from envlib.runtime.word_cache import encode_cached, token_starts
from tests.support import PRETRAINED

CORPUS = "the fox's  notes, of the 2024 fox.\n\n the end of the naïve 糸 \t it's 12 34 . , of the fox " * 8
PARTS = [*CORPUS.split(), *" " * 8, "\n", "\r\n", "\t", "\xa0", "\u0301", "<|im_end|>", "<end>", "'ll", "😀"]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=40).map("".join)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LEADING = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
TRAILING = pre_tokenizers.Split(" ", "merged_with_previous")
# A normalizer, a pre-tokenizer, an added token, and whether the cache may be used.
KINDS = {
    "regex": (normalizers.NFC(), [pre_tokenizers.Split(LEADING, "isolated"), BYTES], "<end>", True),
    "metaspace": (None, [pre_tokenizers.Metaspace(prepend_scheme="first")], "<end>", True),
    "merges across words": (None, [BYTES], "<end>", False),
    "trailing spaces": (None, [TRAILING, BYTES], "<end>", False),
    "prepends": (normalizers.Prepend("▁"), [pre_tokenizers.Metaspace()], "<end>", False),
    "a token with a space": (None, [pre_tokenizers.ByteLevel(add_prefix_space=False)], "the end", False),
    "a token that strips": (None, [pre_tokenizers.Metaspace()], AddedToken("<end>", rstrip=True), False),
}


def trained(kind):
    normalizer, splitters, added, _ = KINDS[kind]
    core = Tokenizer(models.BPE())
    core.normalizer, core.pre_tokenizer = normalizer, pre_tokenizers.Sequence(splitters)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    core.add_tokens([added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@functools.cache
def tokenizer_of(kind):
    return trained(kind) if kind in KINDS else load_tokenizer(kind)


@pytest.mark.parametrize("kind", [*KINDS, PRETRAINED])
@settings(deadline=None)
@given(TEXTS, TEXTS, st.integers(1, 9), st.sampled_from([1, 20, 768]))
def test_ids_and_offsets_are_the_tokenizers_own(kind, before, after, every, passage):
    tokenizer, text = tokenizer_of(kind), before + CORPUS + after
    expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    with mock.patch.object(word_cache, "PASSAGE_CHARACTERS", passage):
        assert encode_cached(tokenizer, text) == expected["input_ids"]
        assert token_starts(tokenizer, text, every) == [
            start for start, _ in expected["offset_mapping"][every::every]
        ]
    assert bool(word_cache._cache_of(tokenizer)) == (kind == PRETRAINED or KINDS[kind][3])


def test_the_cache_is_bounded_and_follows_an_added_token(monkeypatch):
    tokenizer = trained("regex")
    monkeypatch.setattr(word_cache, "MAX_WORDS", 300)
    monkeypatch.setattr(word_cache, "MAX_PASSAGES", 5)
    for start in range(1000, 3000, 200):
        text = "the " + " ".join(map(str, range(start, start + 200)))
        assert encode_cached(tokenizer, text) == encode(tokenizer, text)
        assert len(word_cache._cache_of(tokenizer).words) < 510
        assert len(word_cache._cache_of(tokenizer).passages) <= 5
    before = encode_cached(tokenizer, CORPUS)
    tokenizer.add_tokens(["ote"])
    assert before != encode_cached(tokenizer, CORPUS) == encode(tokenizer, CORPUS)


@given(st.text(" a.\né", max_size=80))
def test_words_are_split_at_the_boundaries_only(text):
    assert word_cache._split_words(text) == word_cache._BOUNDARY.split(text)
