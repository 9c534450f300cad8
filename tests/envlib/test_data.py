import bz2
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envlib import DistaffError
from envlib.data import json_rows
from envlib.data.holdout import hold_out
from envlib.data.record import Record
from envlib.data.sources import read_dataset, read_rows
from envlib.data.spool import Spool

ROWS = [{"title": 'a, "b"', "text": "two\nlines; é"}, {"title": "c", "text": "d"}]
CSV = 'title,text\n"a, ""b""","two\nlines; é"\nc,d\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path):
    return [row.fields for row in read_rows(path, ("title", "text"))]


def parquet(table=None):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table or pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def arrow(table=None, writer=pyarrow.ipc.new_stream):
    sink, table = pyarrow.BufferOutputStream(), table or pyarrow.Table.from_pylist(ROWS)
    with writer(sink, table.schema) as file:
        file.write_table(table)
    return sink.getvalue().to_pybytes()


COMPRESSORS = {
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("a.JSON", JSONL.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").replace("title", "Title").encode("utf-8-sig")),
        ("a.parquet", parquet()),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r").encode()),
        ("a.csv", 'sep=;\nMy jokes, 2013;\n;\n TITLE ;Text\n"a, ""b""";"two\nlines; é"\n;\n\nc;d\n'.encode()),
        ("a.txt", 'title\ttext\n"a, ""b"""\t"two\nlines; é"\nc\td\n'.encode("utf-16")),
        ("a.csv", 'title, text\n"a, ""b""", "two\nlines; é"\ntitle, text\nc, d'.encode()),
        ("a.arrow", arrow()),
        ("a.arrow", arrow(writer=pyarrow.ipc.new_file)),
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content, compress):
    path = tmp_path / (name if compress is bytes else f"{name}.gz")
    path.write_bytes(compress(content))
    assert read(path) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL.encode() + b'{"title": ', "line 3: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1].encode(), "truncated: its array is not closed after 2 rows"),
        ("a.json", b"[1]", "row 0: a row must be an object"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b"", "holds no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged or truncated"),
        ("a.parquet", b"text", "not a readable parquet file"),
        ("a.csv", CSV.encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", CSV.encode() + b"e,f,g\n", "line 5: the row has 3 cells"),
        ("a.csv", CSV.encode() + b'e,"f\ng,h\n', "line 5: not valid CSV"),
        ("a.csv", b"title,text,Title\n", "two columns are called title"),
        ("a.csv", b"a,b\n1,2\n", "header with the columns title, text"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.arrow", arrow()[:-30], "not a readable Arrow file"),
        ("a.jsonl", b'{"a": "\xed\xa0\xbd"}\r' * 9000 + b'{"a": "\xe9"}', "line 9001: this is not UTF-8"),
        (
            "a.parquet",
            parquet(pyarrow.table({"a": pyarrow.array([b"", b"\xe9"]).view("string")})),
            "row 1: .*UTF-8",
        ),
    ],
    ids=range(16),
)
def test_a_bad_file_is_refused_with_its_location(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DistaffError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_reads_whole_or_is_refused(tmp_path, suffix):
    for name, content in {
        "a.jsonl": JSONL.encode(),
        "a.csv": CSV.encode("utf-16"),
        "a.arrow": arrow(),
    }.items():
        path = tmp_path / f"{name}.{suffix}"
        path.write_bytes(COMPRESSORS[suffix](content))
        assert read(path) == ROWS
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(DistaffError, match=r"truncated|not a readable"):
            read(path)


@pytest.mark.parametrize("half", ["\ud83d", "\udc80", "\ude00"], ids=ascii)
def test_half_of_an_emoji_is_read_with_the_text_around_it(tmp_path, half):
    # The texts have every length, so that a half also falls on the edges of the decoder's blocks.
    texts = [f"{'x' * length}{half} é{half}" for length in range(7)] * 1000
    rows = [{"title": [text], "text": text} for text in texts]
    raw = pyarrow.array([text.encode(errors="surrogatepass") for text in texts]).view("string")
    table = pyarrow.table({"title": pyarrow.ListArray.from_arrays(range(len(raw) + 1), raw), "text": raw})
    files = {"escaped.json": json.dumps(rows).encode(), "a.parquet": parquet(table), "a.arrow": arrow(table)}
    for encoding in ("utf-8", "utf-16"):
        cells = "title,text\n" + "\n".join(f"['{text}'],{text}" for text in texts)
        files[f"{encoding}.csv"] = cells.encode(encoding, "surrogatepass")
        files[f"{encoding}.json"] = json.dumps(rows, ensure_ascii=False).encode(encoding, "surrogatepass")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        records = list(read_rows(tmp_path / name, ("title", "text")))
        assert [record.need("text") for record in records] == texts, name
        assert records[0].need("title", nested=True) == texts[:1], name


def test_a_csv_file_may_have_the_one_expected_column(tmp_path):
    (tmp_path / "a.csv").write_text("My prompts\nPrompt\nHello\n")
    assert [row.fields for row in read_rows(tmp_path, ["prompt"])] == [{"prompt": "Hello"}]


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 1 << 20)
    (tmp_path / "a.json").write_text('{"text": "' + "x" * (3 << 20))
    with pytest.raises(DistaffError, match="1,048,576 characters at most"):
        read(tmp_path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=5
)


@settings(deadline=None)
@given(
    st.lists(st.fixed_dictionaries({"a": VALUES}), min_size=1), st.integers(1, 9), st.sampled_from([None, 1])
)
def test_json_read_in_blocks_equals_json_read_whole(tmp_path_factory, rows, block, indent):
    path = tmp_path_factory.mktemp("blocks") / "a.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "BLOCK_CHARACTERS", block)
        assert read(path) == rows


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.json", "[", '{"text": "%s"},', "]"),
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.csv", "title,text\n", "a,%s\n", ""),
    ],
)
def test_a_large_file_is_not_held_in_memory(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("x" * 100_000) * 400 + end)
    spool = Spool()
    tracemalloc.start()
    try:
        texts = [spool.put(row.fields["text"]) for row in read_rows(tmp_path, ("title", "text"))]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(texts), texts[-1].read()) == (400, "x" * 100_000)
    assert peak < 8_000_000


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', "['a b', \"it's\"]", "['a b'\n \"it's\"]"])
def test_a_list_in_a_cell_reads_as_json_python_or_numpy_wrote_it(cell):
    row = Record("here", {"answers": cell, "meta": "{'Inner': [1]}", "text": "[deleted]"}, flat=True)
    assert row.find("answers", nested=True) == ["a b", "it's"]
    assert (row.find("answers"), row.find("meta.inner"), row.find("text", nested=True)) == (
        cell,
        [1],
        "[deleted]",
    )


def test_a_dataset_goes_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.csv").write_text(CSV)
    assert [row for _, row in read_dataset(str(tmp_path / "set"), None, None)] == ROWS


def test_the_split_is_fixed_and_keeps_repeats_on_one_side():
    words = [f"task {number}" for number in range(10)]
    training, held = hold_out(words, 0.2, str)
    assert sorted(training + held) == words
    assert held == ["task 2", "task 8", "task 3"]
    assert hold_out([word.upper() for word in words[::-1] * 2], 0.2, str)[1] == [
        word.upper() for word in held for _ in range(2)
    ]
