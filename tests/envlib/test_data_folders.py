"""A dataset's folder gives the rows of one split, and never a test split in place of the training one."""

import gzip
import json
import lzma
import socket

import datasets
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from envlib import DistaffError, read_rows
from envlib.data.holdout import splitting
from envlib.data.sources import source_files

DOWNLOADED = {
    "README.md": "---\nlicense: mit\n---\n",
    ".gitattributes": "",
    ".cache/huggingface/download/train.jsonl": [-1],
    "dataset_infos.json": "{}",
    "statistics.json": '{"rows": 3}',
    "eval/run.py": "",
}
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: [b.jsonl, ./a.jsonl]}
  - {split: test, path: "held/*"}
- {config_name: 2024, data_dir: year}
- {config_name: wrapped, data_files: a.jsonl, field: rows}
- {config_name: remote, data_files: "memory://rows.jsonl"}
---
"""


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    yield
    assert not attempts


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my test [set] 12:30"


def write(folder, files):
    """Write each text as it is, and each list of numbers as rows in the format that the name implies."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
            continue
        table = pyarrow.table({"n": content})
        if ".parquet" in name:
            pyarrow.parquet.write_table(table, path)
        elif ".arrow" in name:
            with pyarrow.ipc.new_stream(path, table.schema) as file:
                file.write_table(table)
        else:
            lines = ["n", *map(str, content)] if ".csv" in name else map(json.dumps, table.to_pylist())
            compress = {".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
            path.write_bytes(compress("\n".join(lines).encode()))


def read(source):
    return [int(row.need("n")) for row in read_rows(source, ["n"])]


def test_saved_datasets_give_their_shards_in_order(folder):
    numbers = {"train": list(range(200)), "test": [900, 901]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"n": n}) for name, n in numbers.items()})
    splits.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    write(folder, {"train/cache-0123.arrow": [-1]})
    assert read(folder) == read(folder / "train") == numbers["train"]
    assert read(f"{folder}::test") == read(folder / "test") == numbers["test"]
    with pytest.raises(DistaffError, match=r"split 'dev'.*one of: train, test, all"):
        read(f"{folder}::dev")
    (folder / "dataset_dict.json").unlink()
    assert read(folder) == numbers["train"]
    source_files(folder)[1].unlink()
    with pytest.raises(DistaffError, match="data-00001-of-00003"):
        read(folder)


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "csv", "arrow", "jsonl.gz", "json.xz"])
@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"),
        ("plain/train-00000-of-00002", "plain/train-00001-of-00002", "plain/test-00000-of-00001"),
        ("train/a", "train/b", "test/train_times"),
        ("sums_train_0", "sums_train_1", "sums_test"),
        ("training_data/train0", "training_data/train1", "training_data/test"),
        ("data/Train0", "data/Train1", "data/Test"),
    ],
    ids=lambda names: names[0],
)
def test_a_downloaded_folder_gives_one_split(folder, names, extension):
    files = {f"{name}.{extension}": rows for name, rows in zip(names, [[0, 1], [2], [90, 91]], strict=True)}
    write(folder, DOWNLOADED | files)
    assert (read(folder), read(f"{folder}::test")) == ([0, 1, 2], [90, 91])


def test_a_snapshot_of_links_in_the_hubs_cache(tmp_path):
    repository = tmp_path / ".cache/huggingface/hub/datasets--a--b"
    (data := repository / "snapshots/0123/data").mkdir(parents=True)
    for split, rows in {"train": [0, 1], "test": [90]}.items():
        write(repository, {"rows.parquet": rows, f"blobs/{split}": ""})
        (repository / "rows.parquet").replace(repository / "blobs" / split)
        (data / f"{split}-00000-of-00001.parquet").symlink_to(f"../../../blobs/{split}")
    assert (read(data.parent), read(data), read(f"{data.parent}:default:test")) == ([0, 1], [0, 1], [90])
    (repository / "blobs/train").unlink()
    with pytest.raises(DistaffError, match="links to a missing file"):
        read(data)


def test_the_readme_declares_configs_and_splits(folder):
    files = {"a.jsonl": [1], "b.jsonl": [0], "held/c.csv": [90], "year/train.csv": [5], "year/dev.csv": [95]}
    write(folder, files | {"README.md": CARD})
    choices = ["main", "main:test", "2024", "2024:validation"]
    assert [read(f"{folder}:{choice}") for choice in choices] == [[0, 1], [90], [5], [95]]
    refusals = {
        "": "several configs.*one of: main, 2024",
        ":other": "no config 'other'",
        ":wrapped": "sets field",
        ":remote": "not a file in the folder",
    }
    for choice, message in refusals.items():
        with pytest.raises(DistaffError, match=message):
            read(f"{folder}{choice}")
    write(folder, {"README.md": CARD.replace("main", "default")})
    assert read(folder) == [0, 1]


def test_subfolders_are_configs(folder, caplog):
    write(folder, {"en/train.csv": [0], "en/test.csv": [90], "fr/train.csv": [1], "fr/test.csv": [91]})
    assert (read(f"{folder}:fr"), read(f"{folder}:en:test"), caplog.text) == ([1], [90], "")
    assert read(folder) == [0, 1]
    assert "reading en, fr as one dataset" in caplog.text
    with pytest.raises(DistaffError, match=r"no config or subfolder 'test'.*::test"):
        read(f"{folder}:test")


@pytest.mark.parametrize("signs", [{}, {".gitattributes": ""}], ids=["plain", "in git"])
@pytest.mark.parametrize(
    ("files", "rows", "warning"),
    [
        ({"a.jsonl": [0], "b.csv": [1], "c.parquet": [2], "old/a.jsonl": [-1]}, [0, 1, 2], ""),
        ({"extra.jsonl": [0], "train.jsonl": [1], "raw/train.jsonl": [-1]}, [0, 1], ""),
        ({"eval_100.jsonl": [0], "eval_50.jsonl": [1]}, [0, 1], ""),
        ({"a.jsonl": [0], "test/a.jsonl": [90]}, [0], ""),
        ({"1.json": [0], "2.json": [1]}, [0, 1], ""),
        ({"math.csv": [0], "unit_test_tasks.csv": [1]}, [0, 1], "unit_test_tasks.csv is read with"),
        ({"more.csv": [0], "train.csv": [1], "test.csv": [90]}, [0, 1], "and not test.csv"),
        ({"human_eval_train.csv": [0], "human_eval_dev.csv": [90]}, [0], "and not human_eval_dev.csv"),
        ({"train-00000-of-00003.csv": [0], "train-00002-of-00003.csv": [1]}, [0, 1], "2 of its 3 shards"),
    ],
)
def test_a_folder_of_loose_files_is_read_whole_or_says_what_is_not(
    folder, caplog, signs, files, rows, warning
):
    write(folder, signs | files)
    assert read(folder) == rows
    assert warning in caplog.text if warning else not caplog.text


def test_a_compressed_copy_beside_a_file_is_not_read_twice(folder):
    write(folder, {"a.jsonl": [0], "a.jsonl.xz": [0]})
    assert read(folder) == [0]


@pytest.mark.parametrize(
    "names",
    [
        ["dev.csv", "test.csv"],
        ["data/test-00000-of-00001.csv"],
        ["test/a.csv"],
        ["data/test_sft-00000-of-00001.csv", "data/train_sft-00000-of-00001.csv"],
    ],
)
def test_a_folder_without_a_train_split_needs_a_choice(folder, names):
    write(folder, {name: [number] for number, name in enumerate(names)})
    with pytest.raises(DistaffError, match=r"split 'train'.*one of: .*test"):
        read(folder)
    assert read(f"{folder}::all") == list(range(len(names)))


def test_a_run_of_the_first_release_still_reads_all_loose_files(folder):
    write(folder, {"train.jsonl": [1, 2], "test.jsonl": [9]})
    assert [row.fields["n"] for row in read_rows(folder, ["n"])] == [1, 2]
    with splitting(lambda: "ranked"):
        assert [row.fields["n"] for row in read_rows(folder, ["n"])] == [9, 1, 2]
