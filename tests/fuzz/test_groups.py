"""Stored groups: safetensors bodies, batch streams, routed experts and dumps."""

import base64
import contextlib
import json
import math
import struct
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from safetensors import numpy as safetensors

from envlib import Batch, DistaffError, Episode, ScoredDataGroup
from envlib.storage.dumps import dump_model, read_dump
from envlib.storage.journal import settings_path
from envlib.types import ragged
from envlib.types.batch_stream import read_stream, write_stream
from envlib.types.episode import Completion, record_call
from envlib.types.routed_experts import (
    SerializedRoutedExperts,
    check_routed_experts,
    deserialize_routed_experts,
    serialize_routed_experts,
)
from envlib.types.serialization import SerializedGroup, deserialize_batch, serialize_batch, to_json
from tests.fuzz.harness import holds_for
from tests.fuzz.inputs import (
    JSON_VALUES,
    TEXTS,
    bent,
    chunks_of,
    damaged_json,
    garbled,
    random_cuts,
    without_surrogates,
)

BATCH = Batch(step=1, outcomes=[], groups=[])
LENGTHS = [0, 1, 2, -1, -2, 127, 2**20, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint64", "float16", "float32", "float64", "bool"]
MINIMAL = {"tokens": [[5, 6]], "masks": [[-100, 6]], "scores": [1.0]}
TEXT_FIELDS = st.fixed_dictionaries(
    {"errors": st.lists(TEXTS, max_size=2), "metrics": st.dictionaries(TEXTS, st.floats(-9, 9), max_size=2)},
    optional={"messages": JSON_VALUES},
)


def valid_group(texts, rng):
    """The fields of a group that can be trained on, whose sequences share prefixes."""
    ids, count = [0, rng.choice([1, 127, 128, 2**15, 2**31 - 1])], rng.randint(1, 4)
    tokens = [rng.choices(ids, k=rng.randint(2, 6)) for _ in range(count)]
    masks = [[-100, *(rng.choice([-100, token]) for token in row[1:-1]), row[-1]] for row in tokens]
    fields = texts | {"tokens": tokens, "masks": masks, "scores": [rng.random() for _ in tokens]}
    if "messages" in texts:
        fields["messages"] = [[{"content": texts["messages"]}, rng.choice(["a", "ab"])] for _ in tokens]
    if rng.random() < 0.7:
        values, version = [-0.5, rng.choice([-2.0, -0.1, -1e-300])], rng.choice([0, 300])
        fields["inference_logprobs"] = [
            [1.0 if one < 0 else rng.choice(values) for one in row] for row in masks
        ]
        fields["versions"] = [[-1 if one < 0 else version for one in row] for row in masks]
    return fields


def body_of(fields, compact=True):
    return SerializedGroup.of(ScoredDataGroup(**fields)).to_bytes(compact)


def batch_case(texts, rng):
    groups = [valid_group(texts, rng) for _ in range(rng.choice([1, 1, 2]))]
    return groups, rng.random() < 0.8, sorted(rng.randrange(2000) for _ in range(rng.choice([0, 2, 40])))


HALVES = {"messages": [[{"\ud83d": "a\ud83d"}]], "errors": ["E: \udc80"], "metrics": {"\ud800": 1.0}}


@holds_for(
    TEXT_FIELDS,
    vary=batch_case,
    examples=[([MINIMAL | HALVES], True, []), ([MINIMAL | HALVES], False, [])],
    draws=12,
)
def test_a_group_is_read_back_from_every_format_with_its_surrogates_replaced(case):
    groups, compact, cuts = case
    expected = [ScoredDataGroup(**without_surrogates(fields)) for fields in groups]
    bodies = [body_of(fields, compact) for fields in groups]
    assert read_stream(chunks_of(b"".join(write_stream(BATCH, bodies)), cuts)).to_batch().groups == expected
    assert deserialize_batch(serialize_batch(BATCH, bodies)).groups == expected
    serialized = SerializedGroup.of(ScoredDataGroup(**groups[0]))
    serialized.check()
    assert ScoredDataGroup.model_validate_json(to_json(serialized.fields())) == expected[0]
    assert serialized.outcome("env", 0).errors == expected[0].errors


def test_recorded_episodes_with_lone_surrogates_are_read_back():
    call, traces = (
        Completion(text="", prompt_ids=[5], token_ids=[6], logprobs=[-1], versions=[0], finish_reason="stop"),
        [],
    )
    record_call(traces, [{"role": "user", "content": "a\ud83db"}], call)
    episodes = [(Episode(reward=1, metrics={"m\ud83d": 2}), traces), (Episode(error="E: \udc80"), [])]
    group = SerializedGroup.read(SerializedGroup.from_recorded(episodes, 1.0).to_bytes()).group()
    assert (group.messages[0][0]["content"], group.metrics, group.errors) == (
        r"a\ud83db",
        {r"m\ud83d": 2},
        [r"E: \udc80"],
    )


def with_tensors(body, changes):
    return safetensors.save(
        safetensors.load(body) | {name: np.array(value) for name, value in changes.items()}
    )


def with_head(body, text):
    return with_tensors(body, {"head": np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)})


def damaged_body(body, rng):
    tensors, chance = safetensors.load(body), rng.random()
    if chance < 0.15:
        return garbled(body, rng)
    if chance < 0.45:
        return with_head(body, damaged_json(json.loads(tensors["head"].tobytes()), rng))
    name = rng.choice(sorted(tensors))
    array = tensors.pop(name).copy()
    if chance < 0.55:
        tensors[name] = array.astype(rng.choice(DTYPES))
    elif chance < 0.65:
        tensors[name] = rng.choice(
            [array[1:], array[None], np.tile(array, 2), np.array(0), np.zeros(9000, np.int8)]
        )
    elif chance < 0.7:
        tensors[rng.choice(["advantages", "ref_logprobs", "versions", "tokens.like"])] = array
    elif chance < 0.95 and len(array):
        index, amount = rng.randrange(len(array)), np.array([rng.choice(LENGTHS)]).astype(array.dtype)
        array[index : index + 1] += amount
        tensors[name] = array
        if (shared := name.replace(".lengths", ".shared")) != name and shared in tensors:
            tensors[shared] = tensors[shared] + amount * (np.arange(len(array)) == index)  # a consistent lie
    return safetensors.save(tensors)


def hostile_group(texts, rng):
    with np.errstate(all="ignore"):
        return damaged_body(body_of(valid_group(texts, rng), rng.random() < 0.8), rng)


PLAIN = body_of(MINIMAL)
NO_ENTRIES = np.zeros(0, np.int8)


@holds_for(
    TEXT_FIELDS,
    vary=hostile_group,
    examples=[
        with_tensors(PLAIN, {"versions": NO_ENTRIES, "versions.lengths": np.zeros(100_000, np.int8)}),
        with_head(PLAIN, '{"scores": [1], "inference_logprobs": [[1, -1]]}'),
        with_head(PLAIN, '{"scores": [1], "distill_logprobs": [[[-Infinity]]]}'),
    ],
    draws=30,
)
def test_any_body_is_refused_or_is_a_group_that_can_be_stored_and_read_again(body):
    tracemalloc.start()
    try:
        group = SerializedGroup.read(body, max_mib=1)
    except ValueError:
        return
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (4 << 20) + 50 * len(body)
    with contextlib.suppress(ValueError):
        group.check()
    again = SerializedGroup.read(group.to_bytes())
    assert again.group().model_dump_json() == group.group().model_dump_json()
    json.loads(to_json(again.fields()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"advantages": [0.5]}, "'advantages' belongs to no"),
        ({"versions.lengths": [2]}, "'versions.lengths' belongs to no"),
        ({"masks.lengths": [2**50 + 1], "masks.shared": [2**50]}, "over 4096 MiB"),
    ],
)
def test_a_stray_tensor_or_a_vast_length_is_refused_even_without_a_limit(changes, message):
    with pytest.raises(ValueError, match=message):
        SerializedGroup.read(with_tensors(PLAIN, changes))


def damaged_batch(texts, rng):
    """A batch as a stream and as one file, and where to cut the stream into chunks."""
    bodies = [body_of(valid_group(texts, rng))]
    frames, whole = list(write_stream(BATCH, bodies)), serialize_batch(BATCH, bodies)
    index = rng.randrange(len(frames))
    lie = struct.pack("<q", rng.choice([*LENGTHS, len(frames[index]) - 9, len(frames[index]) - 7]))
    frames[index] = rng.choice([lie + frames[index][8:], garbled(frames[index], rng), b"", frames[index] * 2])
    stream = b"".join(frames)
    return (
        stream,
        rng.choice([garbled(whole, rng), whole.replace(b'"0":', b'"1":')]),
        random_cuts(stream, rng),
    )


@holds_for(
    TEXT_FIELDS,
    vary=damaged_batch,
    examples=[(bytes(8), serialize_batch(BATCH, [PLAIN]).replace(b'"0":', b'"1":'), [])],
    draws=12,
)
def test_a_damaged_batch_gives_the_same_documented_result_however_it_is_chunked(case):
    stream, whole, cuts = case

    def read(chunks):
        try:
            return ascii(read_stream(chunks).to_batch())
        except (ValueError, EOFError) as error:
            return type(error)

    assert read([stream]) == read(chunks_of(stream, cuts))
    with contextlib.suppress(ValueError):
        deserialize_batch(whole)


def random_rows(values, rng):
    return [rng.choices(values, k=rng.randint(0, 5)) for _ in range(rng.randint(0, 7))]


VALUES = st.lists(st.integers(-130, 260) | st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=3)


@holds_for(VALUES, vary=random_rows, draws=15)
def test_each_row_omits_the_longest_prefix_that_any_earlier_row_has(rows):
    arrays = [np.array(row, np.int64) for row in rows]
    prefixes = ragged.shared_prefixes(arrays)
    for index, (shared, _) in enumerate(prefixes):
        ends = range(1, len(rows[index]) + 1)
        assert shared == sum(any(row[:end] == rows[index][:end] for row in rows[:index]) for end in ends)
    restored = ragged.unflatten("x", ragged.flatten("x", arrays, np.int64, prefixes), np.int64, None)
    assert [row.tolist() for row in restored] == rows


def lying_layout(values, rng):
    """Rows of `length`, `shared` and `like` that add up but may point anywhere, and the stored entries."""
    layout = [
        (rng.randint(0, 4), rng.choice([0, 0, 1, 2, 3]), rng.randint(-1, n)) for n in range(rng.randint(1, 4))
    ]
    count = sum(length - shared for length, shared, _ in layout) + rng.choice([0] * 8 + [-1, 1])
    return layout, rng.choices(values, k=max(0, count)), rng.choice([None, -100, -100])


def slow_unflatten(layout, stored, filler):
    rows, stored = [], list(stored)
    for length, shared, like in layout:
        if like >= len(rows):
            return None
        row = (rows[like] if like >= 0 else [] if filler is None else [filler] * shared)[:shared]
        if not shared == len(row) <= length <= shared + len(stored):
            return None
        rows.append(row + [stored.pop(0) for _ in range(length - shared)])
    return None if stored else rows


@holds_for(VALUES, vary=lying_layout, draws=20)
def test_a_layout_is_read_or_refused_as_the_slow_reader_does(case):
    layout, stored, filler = case
    tensors = dict(zip(["x.lengths", "x.shared", "x.like"], np.array(layout).T, strict=True))
    try:
        rows = [
            row.tolist()
            for row in ragged.unflatten("x", tensors | {"x": np.array(stored, np.int64)}, np.int64, filler)
        ]
    except ValueError:
        rows = None
    assert rows == slow_unflatten(layout, stored, filler)


def as_arrays(experts):
    return [
        None if row is None else np.array(row, np.uint16).reshape(-1, 1, 1).repeat(2, 2) for row in experts
    ]


def routed_case(experts, rng):
    """Tokens, the expert of each input, and their serialized form with one entry damaged."""
    tokens = [[0, *row] for row in random_rows([0, 1], rng)] or [[0]]
    rows = [rng.choice([None, *[[experts[token - 1] for token in row[:-1]]] * 4]) for row in tokens]
    entries = [entry and entry.model_dump() for entry in serialize_routed_experts(tokens, as_arrays(rows))]
    if (entry := rng.choice(entries)) and rng.random() < 0.6:
        header = ["(", "-1", "99999999999", "0,", "'O'", "<f4", ">i8", "True"]
        entry["rest"] = base64.b64encode(garbled(base64.b64decode(entry["rest"]), rng, header)).decode()
    elif entry:
        entry |= {rng.choice(["like", "shared"]): rng.choice([0, 1, 2, 3, 9, 2**70])}
    return tokens, rows, entries


@holds_for(st.lists(st.integers(0, 2**16 - 1), min_size=1, max_size=2), vary=routed_case, draws=12)
def test_routed_experts_are_read_back_and_any_that_pass_the_check_fit_their_tokens(case):
    tokens, rows, entries = case
    serialized = serialize_routed_experts(tokens, as_arrays(rows))
    check_routed_experts(serialized, tokens, None)
    restored = deserialize_routed_experts(serialized)
    assert [None if row is None else row[:, 0, 1].tolist() for row in restored] == rows
    damaged = [entry and SerializedRoutedExperts(**entry) for entry in entries]
    with warnings.catch_warnings(action="ignore"):  # numpy warns about some headers
        try:
            check_routed_experts(damaged, tokens, None)
        except ValueError:
            return
        for row, experts in zip(tokens, deserialize_routed_experts(damaged), strict=True):
            assert experts is None or (experts.ndim == 3 and len(experts) < len(row))


def dump_case(texts, rng):
    """Valid groups, a damaged line to follow them, and how much of the file has been written so far."""
    groups = [valid_group(texts, rng) for _ in range(rng.randint(1, 2))]
    fields = rng.choice([groups[0], groups[0] | {"episodes": [0], "routes": [{"rest": ""}], "format": 1}])
    last = damaged_json(
        rng.choice([fields, bent(fields, rng), fields | {"temperature": 1, "overrides": []}]), rng
    )
    return groups, last.encode(errors="surrogatepass"), rng.random()


@holds_for(
    TEXT_FIELDS,
    vary=dump_case,
    examples=[
        ([MINIMAL], b"[" * 5000, 0.5),
        ([MINIMAL] * 2, b"", 0.499),
        (
            [MINIMAL],
            json.dumps(MINIMAL | {"messages": [0]}).replace("[0]", "[" * 700 + "]" * 700).encode(),
            0,
        ),
        ([MINIMAL], b'{"settings": {"model": 1}}', 0.5),
    ],
    draws=10,
)
def test_a_growing_dump_is_read_whole_and_a_damaged_line_is_named(case):
    groups, last, share = case
    lines = [json.dumps(fields) for fields in groups]
    data = "".join(f"{line}\n" for line in lines).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dump.jsonl")
        path.write_bytes(data[: math.floor(share * len(data))])
        read = list(read_dump(path, growing=True))
        path.write_bytes(data + last)
        number, offset, _ = read[-1] if read else (0, 0, None)
        try:
            for entry in read_dump(path, offset, number):
                read.append(entry)
        except DistaffError as error:
            assert f"{path}, line " in str(error)
        settings_path(path).write_bytes(last)
        assert isinstance(dump_model(path), str | None)
    stored = []
    with contextlib.suppress(ValueError):  # the last line may be nested too deeply to store
        for _, _, group in read:
            stored.append(SerializedGroup.read(SerializedGroup.of(group).to_bytes()).group())
    assert stored[: len(groups)] == [ScoredDataGroup(**without_surrogates(fields)) for fields in groups]
    assert [number for number, _, _ in read[: len(groups)]] == list(range(1, len(groups) + 1))
