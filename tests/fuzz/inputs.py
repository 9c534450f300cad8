"""Awkward values, and mutations that turn a valid input into an almost valid one."""

import copy
import itertools
import json
import math

from hypothesis import strategies as st

from tests.environments.growth import growth

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, -100, 255, 2**31 - 1, 2**31, 2**40, 2**63, -(2**63) - 1, 10**400),
    *(0.5, -0.0, 1.0, 1e-320, 1e308, math.nan, math.inf, -math.inf),
    *("", "x", "0", "1", "-1", "\0", "\ud800", "a\udfffb", "²", "٣", "9" * 5000, "4294967296"),
    *([], [[]], [None], [1], [[1, 2]], ["x"], [{}], {}, {"": {}}, {"\ud800": 1}, {"text": 1}),
]
ODD_TEXTS = [
    *"\0\t\n\r \"'\\{}[]:,-.e01\x1b\x85\u2028\ufeff\ud800\udc80²٣İ😀",
    *("\r\n", "\\ud83d", "\\u0000", "NaN", "-Infinity", "1e999", "null", "9" * 30, "9" * 5000),
]
CHARACTERS = st.sampled_from([text for text in ODD_TEXTS if len(text) == 1]) | st.characters()
TEXTS = st.text(max_size=6) | st.lists(CHARACTERS, max_size=4).map("".join)
"""Short texts, some of which have lone surrogates."""
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def bent(value, rng, odd=ODD_VALUES):
    """A copy of nested lists and dicts with one entry replaced, removed or repeated."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        near = type(value) is int and rng.random() < 0.4
        return value + rng.choice([-2, -1, 1, 2]) if near else copy.deepcopy(rng.choice(odd))
    value, chance = copy.copy(value), rng.random()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance < 0.08:
        del value[key]
    elif chance < 0.16 and isinstance(value, list):
        value.insert(rng.randrange(len(value)), value[key])
    else:
        value[key] = bent(value[key], rng, odd)
    return value


def garbled(text, rng, pieces=()):
    """A text or bytes after a few random edits. `pieces` are words of the format that edits may insert."""
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        start = rng.randint(0, len(text))
        end = min(len(text), start + rng.choice([0, 0, 0, 1, 1, 2, 8, rng.randint(0, len(text))]))
        piece, chance = rng.choice(pieces if pieces and rng.random() < 0.6 else ODD_TEXTS), rng.random()
        if isinstance(text, bytes):
            piece = rng.randbytes(end - start) if rng.random() < 0.3 else piece.encode(errors="surrogatepass")
        if chance < 0.15:
            piece = piece[:0]
        elif chance < 0.3:
            source = rng.randint(0, len(text))
            piece = text[source : source + rng.choice([4, 40, 400])]
        elif chance < 0.33:
            piece = piece[:20] * rng.choice([20, 300, 1500])
        text = text[:start] + piece + text[end:]
    return text


def damaged_json(value, rng, pieces=()):
    """The JSON of a value that is bent, nested deeply in one place, or garbled as text."""
    chance = rng.random()
    if chance < 0.25:
        return garbled(json.dumps(value), rng, pieces)
    if chance < 0.3:
        depth = rng.choice([30, 150, 300, 900, 5000])
        opening, closing = rng.choice([("[", "]"), ('{"a":', "}")])
        return json.dumps(bent(value, rng, ["HERE"])).replace(
            '"HERE"', f"{opening * depth}0{closing * depth}"
        )
    for _ in range(rng.choice([1, 1, 2, 3])):
        value = bent(value, rng)
    return json.dumps(value)


def random_cuts(data, rng):
    return sorted(rng.randint(0, len(data)) for _ in range(rng.choice([0, 1, 3, 30])))


def chunks_of(data, cuts):
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def without_surrogates(value):
    """What a JSON value should become when it is stored, worked out by way of its text."""
    # `json` joins the escapes of a surrogate pair, which leaves only the lone ones.
    text = json.dumps(json.loads(json.dumps(value)), ensure_ascii=False)
    return json.loads("".join("\ufffd" if "\ud800" <= one <= "\udfff" else one for one in text))


def is_linear(function, unit):
    """Whether the work on repeats of `unit` grows in proportion. Only a repeated bad reading counts."""
    return any(growth(function, unit, longest) < 1.5 for longest in (16_000, 32_000, 64_000))
