"""Field names match in any letter case, and the keys of the objects inside fields are never rewritten."""

import csv
import json
import pickle
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest
from pydantic import BaseModel

from environments.longproc_tasks.travel_planning_trace import Trip
from environments.memagent_tasks.questions import paragraphs_of, question_of
from envlib import DistaffError, Record, read_rows
from envlib.data import keys

OBJECT = {"userName": "Ada", "Home Town": {"ZIP": "N1"}, "x": 1, "X": 2, "Pets": [{"Kind": "cat"}]}


def record_of(folder, row, kind="json"):
    path = folder / f"rows.{kind}"
    if kind == "json":
        path.write_text(json.dumps(row))
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    else:
        write = json.dumps if kind == "csv" else repr
        with path.open("w", newline="") as file:
            cells = [value if isinstance(value, str) else write(value) for value in row.values()]
            csv.writer(file).writerows([row, cells])
    (record,) = read_rows(path, list(row)[:2])
    return record


KINDS = pytest.mark.parametrize("kind", ["json", "parquet", "csv", "tsv"])


@KINDS
def test_nested_keys_are_read_as_written(tmp_path, kind):
    record = record_of(tmp_path, {"The Question": "?", "Expected": OBJECT, "Many": [OBJECT]}, kind)
    assert list(record.fields) == ["the_question", "expected", "many"]
    expected = record.need("expected", nested=True)
    assert json.dumps(expected) == json.dumps(OBJECT)
    assert pickle.loads(pickle.dumps(record.need("many", nested=True))) == [OBJECT]
    assert "username" not in expected
    paths = ["expected.x", "expected.X", "expected.username", "Expected.userName", "expected.home_town.zip"]
    assert [record.find(path) for path in paths] == [1, 2, "Ada", "Ada", "N1"]


@KINDS
def test_fields_that_differ_only_in_case_are_all_kept(tmp_path, kind):
    record = record_of(tmp_path, {"A": "1", "B": "2", "x": "3", "X": "4", "Id": "5", "ID": "6"}, kind)
    assert record.fields == {"a": "1", "b": "2", "x": "3", "X": "4", "Id": "5", "ID": "6"}
    assert (record.find("x"), record.find("X")) == ("3", "4")
    with pytest.raises(DistaffError, match=r"rows.*id could mean 'Id' or 'ID'"):
        record.find("id")


def test_maps_and_json_columns_keep_their_keys(tmp_path):
    text = pyarrow.array([json.dumps(OBJECT)], pyarrow.json_())
    scores = pyarrow.array([[("Ada", 1), ("ada", 2), ("Bob", 3)]], pyarrow.map_("string", "int64"))
    columns = {"Scores": scores, "Whole": text, "Inner": pyarrow.StructArray.from_arrays([text], ["Args"])}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (record,) = read_rows(tmp_path, ())
    assert record.fields == {"scores": scores[0].as_py(), "whole": OBJECT, "inner": {"Args": OBJECT}}
    assert [record.find(f"scores.{name}") for name in ("Ada", "ada", "bob")] == [1, 2, 3]


@dataclass
class Pet:
    kind: str


class Person(BaseModel):
    username: str
    pets: list[Pet] | None
    home_town: dict[str, str]


class Row(BaseModel):
    person: Person
    people: dict[str, Person]
    anything: list[Any]


@KINDS
def test_a_model_matches_its_own_fields_and_leaves_other_keys(tmp_path, kind):
    record = record_of(tmp_path, {"Person": OBJECT, "People": {"Pets": OBJECT}, "Anything": [OBJECT]}, kind)
    person = Person(username="Ada", pets=[Pet("cat")], home_town={"ZIP": "N1"})
    assert record.parse(Row) == Row(person=person, people={"Pets": person}, anything=[OBJECT])


@KINDS
def test_the_shipped_environments_read_nested_names_in_any_case(tmp_path, kind, caplog):
    row = {
        "Prompt": [{"Role": "system", "Content": "Be brief."}, {"Role": "user", "Content": "Who?"}],
        "Reward Model": {"Ground Truth": ["Ada"]},
        "Context": {"TITLE": ["T"], "Sentences": [["a", "b"]]},
        "Constraints": [{"Type": "duration", "City": "Oslo", "Num Days": 2}],
        "Connected Cities": [["Oslo", "Rome"]],
    }
    record = record_of(tmp_path, row, kind)
    assert (question_of(record), paragraphs_of(record)) == (("Who?", ("Ada",)), ["T\nab"])
    assert record.parse(Trip).constraints[0].num_days == 2
    assert not caplog.records


def test_a_released_environments_lower_case_lookup_works_and_is_reported(tmp_path, caplog):
    keys._warn_of_other_spelling.cache_clear()
    turn = record_of(tmp_path, {"turn": {"Role": "user", "Ab": 1, "AB": 2}}).need("turn")
    assert (turn["role"], turn.get("role"), turn.get("ROLE"), turn.get("ab", 0)) == ("user", "user", None, 0)
    assert len(caplog.records) == 1
    assert "'Role'" in caplog.text


def test_objects_in_a_cell_read_as_numpy_prints_them():
    record = Record("here", {"chat": "[{'Role': 'a} {b'}\n {'Role': 'c'}]"}, flat=True)
    assert record.find("chat", nested=True) == [{"Role": "a} {b"}, {"Role": "c"}]
