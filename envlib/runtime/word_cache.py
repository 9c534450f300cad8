"""Tokenizing long prompts through a cache of words, with the same ids that the tokenizer itself gives.

A tokenizer first splits a text into pre-tokens, and encodes each one separately. Nearly all tokenizers split
before a space that follows a printable character. The ids of a text are then the concatenated ids of its
words, and a word that has been seen before costs one lookup. Whole passages are cached too, which helps when
the prompts of a group share a prefix. Each tokenizer is probed for this property, and one that fails the
probe is called directly.
"""

import bisect
import itertools
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from envlib.runtime.control_tokens import control_tokens, literal_spans
from envlib.runtime.pretrained import encode
from envlib.runtime.unicode_text import SURROGATE, well_formed

MIN_TEXT_CHARACTERS = 512
MAX_WORD_CHARACTERS = 64
MAX_WORDS = 200_000
PASSAGE_CHARACTERS = 768
MAX_PASSAGES = 16_384

_BOUNDARY = re.compile(r" (?<=[!-~] )")
_OTHER_SPACE, _MAX_OTHER_SPACES = re.compile(r" (?<![!-~] )"), 16
_WORD_STARTS = ("a", "Z", "7", "'s", ".", "(", " b", "  ", "\n", "\t", "é", "\u0301", "糸")
_ID = np.dtype(np.int32)


@dataclass
class _Cache:
    """Token ids by text. They are stored as bytes, which join quickly and need no garbage collection."""

    words: dict[str, bytes] = field(default_factory=dict)
    """A key has no leading space, but its ids are those of the word with a space before it."""
    passages: dict[str, bytes] = field(default_factory=dict)


_caches: WeakKeyDictionary[Any, tuple[int, _Cache | None]] = WeakKeyDictionary()
"""For each tokenizer, the number of added tokens when it was probed, and its cache if it passed."""


def encode_cached(tokenizer: Any, text: str) -> list[int]:
    """Return the same ids as `encode`, using the cache if the text is long and the tokenizer allows it."""
    if len(text) < MIN_TEXT_CHARACTERS or literal_spans(text) or (cache := _cache_of(tokenizer)) is None:
        return encode(tokenizer, text)
    passages = _encode_passages(tokenizer, cache, well_formed(text))
    return np.frombuffer(b"".join(ids for _, ids in passages), _ID).tolist()


def token_starts(tokenizer: Any, text: str, every: int, *, literal: bool = False) -> list[int]:
    """Return the character offsets at which to split a text into chunks of `every` tokens.

    Args:
        tokenizer: A fast tokenizer, which can report offsets.
        text: The text, which is encoded without special tokens.
        every: The offsets are those of the tokens with the indices `every`, `2 * every`, and so on.
        literal: Whether a control token in the text counts as ordinary characters, as it does in a message.
    """
    if not text.isascii():
        text = SURROGATE.sub("\ufffd", text)  # unlike `well_formed`, this keeps the offsets after a pair
    if literal and (control := control_tokens(tokenizer)).pattern.search(text):
        return control.start_offsets(text)[every::every]
    if len(text) < MIN_TEXT_CHARACTERS or (cache := _cache_of(tokenizer)) is None:
        return _start_offsets(tokenizer, text)[every::every]
    passages, ids = zip(*_encode_passages(tokenizer, cache, text), strict=True)
    characters = list(itertools.accumulate(map(len, passages), initial=0))
    tokens = list(itertools.accumulate((len(encoded) // _ID.itemsize for encoded in ids), initial=0))
    positions = range(every, tokens[-1], every)
    starts = []
    for index, in_passage in itertools.groupby(positions, lambda token: bisect.bisect(tokens, token) - 1):
        within = _start_offsets(tokenizer, passages[index])
        starts += [characters[index] + within[position - tokens[index]] for position in in_passage]
    return starts


def _start_offsets(tokenizer: Any, text: str) -> list[int]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [start for start, _ in encoded["offset_mapping"]]


def _encode_passages(tokenizer: Any, cache: _Cache, text: str) -> Iterator[tuple[str, bytes]]:
    """Yield each passage of a text with its ids. The first is one word, and the rest start with a space."""
    start = 0
    while start < len(text):
        boundary = _BOUNDARY.search(text, start and start + PASSAGE_CHARACTERS)
        passage = text[start : boundary.start() if boundary else None]
        if (ids := cache.passages.get(passage)) is None:
            if start:
                ids = _encode_by_words(tokenizer, cache.words, passage)
            else:
                ids = _as_bytes(encode(tokenizer, passage))
            if len(cache.passages) >= MAX_PASSAGES:
                cache.passages.clear()
            if len(passage) < 2 * PASSAGE_CHARACTERS:
                cache.passages[passage] = ids
        yield passage, ids
        start += len(passage)


def _encode_by_words(tokenizer: Any, known: dict[str, bytes], passage: str) -> bytes:
    words = _split_words(passage[1:])
    encoded: list[Any] = list(map(known.get, words))
    if not all(encoded):
        unknown = list({word for word, ids in zip(words, encoded, strict=True) if not ids})
        new = dict(zip(unknown, map(_as_bytes, _encode_words(tokenizer, unknown)), strict=True))
        encoded = list(map(new.get, words, encoded))
        if len(known) > MAX_WORDS:
            known.clear()
        known.update({word: ids for word, ids in new.items() if len(word) <= MAX_WORD_CHARACTERS})
    return b"".join(encoded)


def _split_words(text: str) -> list[str]:
    """Return `_BOUNDARY.split(text)`. That takes twice as long on prose, where most spaces are boundaries."""
    first, *parts = _OTHER_SPACE.split(text, _MAX_OTHER_SPACES)
    if len(parts) == _MAX_OTHER_SPACES:
        return _BOUNDARY.split(text)
    words = first.split(" ")
    for part in parts:
        continuation, *rest = part.split(" ")
        words[-1] += f" {continuation}"
        words += rest
    return words


def _encode_words(tokenizer: Any, words: list[str]) -> list[list[int]]:
    """Return the ids of each word with a space before it."""
    spaced = [f" {word}" for word in words]
    encoded = tokenizer(spaced, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]


def _as_bytes(ids: list[int]) -> bytes:
    return np.array(ids, _ID).tobytes()


def _cache_of(tokenizer: Any) -> _Cache | None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    if (entry := _caches.get(tokenizer)) is None or entry[0] != len(added):
        cacheable = _splits_at_words(tokenizer) and not any(
            token.rstrip or _BOUNDARY.search(token.content) for token in added.values()
        )
        entry = _caches[tokenizer] = len(added), _Cache() if cacheable else None
    return entry[1]


def _splits_at_words(tokenizer: Any) -> bool:
    """Probe whether encoding a text word by word gives the same pre-tokens and ids as encoding it whole."""
    backend = tokenizer.backend_tokenizer
    if backend.pre_tokenizer is None:
        return False

    def pre_tokens(text: str) -> list[str]:
        normalized = backend.normalizer.normalize_str(text) if backend.normalizer else text
        return [part for part, _ in backend.pre_tokenizer.pre_tokenize_str(normalized)]

    endings = [*string.ascii_letters, *string.digits, *string.punctuation, *tokenizer.all_special_tokens[:8]]
    text = "".join(f"{ending} {opening}" for ending in endings for opening in _WORD_STARTS)
    first, *words = _BOUNDARY.split(text)
    parts = [part for word in [first, *(f" {word}" for word in words)] for part in pre_tokens(word)]
    ids = [*encode(tokenizer, first), *itertools.chain.from_iterable(_encode_words(tokenizer, words))]
    return pre_tokens(text) == parts and encode(tokenizer, text) == ids
