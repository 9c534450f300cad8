"""`Record`: one row of a data file, with its location for error messages."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from envlib.data.keys import (
    alternatives,
    declared_fields,
    key_name,
    match_declared_names,
    matching_keys,
    nested_objects,
)
from envlib.runtime.errors import DistaffError

__all__ = ["Model", "Record", "key_name", "lower_keys"]

Model = TypeVar("Model", bound=BaseModel)

_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


@dataclass(frozen=True)
class Record:
    """One row of data, as `read_rows` yields it. Its methods raise errors that name the file and the row.

    For example:

        question = record.need("question", "input")
        answers = record.find("answers", "reward_model.ground_truth", nested=True) or []
        if not isinstance(question, str):
            raise record.error("question must be text")
    """

    where: str
    """The file and the line or row in it, for error messages."""
    fields: dict[str, Any]
    """The row's values by field name. The names are in lower case, with underscores in place of spaces,
    unless two would then be equal. Objects inside the values keep their keys as they were written."""
    flat: bool = False
    """Whether the file holds only text, as CSV does, so that a list or an object is text in its cell."""
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The names of `fields` as the file spells them, in the same order. CSV's are in lower case here too."""

    def error(self, problem: str) -> DistaffError:
        """Return an error to raise, whose message starts with the row's location."""
        return DistaffError(f"{self.where}: {problem}")

    def find(self, *paths: str, nested: bool = False) -> Any:
        """Return the value of the first of these fields that has one, or else `None`.

        Args:
            *paths: Field names, in any letter case. A dotted path, such as `meta.id`, reaches into an object
                or a parquet map. A blank string and an empty list count as missing.
            nested: Whether the value may be a list or an object, which is then parsed from a CSV cell.
        """
        for path in paths:
            value = self._lookup(self.fields, path)
            if value is None and "." in path:
                parent, _, key = path.rpartition(".")
                container = self.find(parent, nested=True)
                if isinstance(container, list) and all(_is_pair(item) for item in container):
                    container = dict(container)
                value = self._lookup(container, key) if isinstance(container, dict) else None
            elif nested and self.flat:
                value = _parse_cell(value)
            if (value.strip() if isinstance(value, str) else value) not in (None, "", []):
                return value
        return None

    def need(self, *paths: str, nested: bool = False) -> Any:
        """Like `find`, but raise a `DistaffError` if none of the fields has a value."""
        if (value := self.find(*paths, nested=nested)) is None:
            names = ("one of " if len(paths) > 1 else "") + ", ".join(paths)
            raise self.error(f"a value is needed in {names}. The row has: {', '.join(self.fields):.300}")
        return value

    def id(self, index: int, *names: str) -> str | int:
        """Return the row's id from the first of the fields `names` that has a value, or else `index`."""
        value = self.find(*names)
        return value if isinstance(value, str | int) else index

    def parse(self, model: type[Model]) -> Model:
        """Validate the fields that a pydantic model declares, and return an instance of the model.

        The fields of nested models match in any letter case too. The keys of a `dict` are left as they are.
        """
        values = {
            name: match_declared_names(self.find(name, nested=_is_nested(annotation)), [annotation])
            for name, annotation in declared_fields(model).items()
        }
        try:
            return model.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            if problem["type"] == "missing":
                raise self.error(f"a value is needed in {name}") from None
            reason = problem["msg"].removeprefix("Value error, ")
            message = f"{name}: {reason}, but is {problem['input']!r:.40}" if name else reason
            raise self.error(message) from None

    def _lookup(self, container: dict[Any, Any], name: str) -> Any:
        keys = matching_keys(container, name)
        if len(keys) > 1:
            raise self.error(f"{name} could mean {keys[0]!r} or {keys[1]!r}. Rename one of them")
        return container[keys[0]] if keys else None


def lower_keys(value: Any) -> Any:
    """Apply `key_name` to the keys of nested dicts, for a value whose keys are names and not data."""
    if isinstance(value, dict):
        return {key_name(key): lower_keys(item) for key, item in value.items()}
    return [lower_keys(item) for item in value] if isinstance(value, list) else value


def _is_pair(item: Any) -> bool:
    """Whether an item is an entry of a parquet map, which is read as a list of tuples."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _is_nested(annotation: Any) -> bool:
    """Whether a field of this type holds a list or an object, and never text."""
    types = [get_origin(option) or option for option in alternatives(annotation)]
    return str not in types and any(kind in (list, tuple, dict) or declared_fields(kind) for kind in types)


def _parse_cell(cell: Any) -> Any:
    """Parse a list or an object as JSON writes it, or as Python or NumPy prints it. Other text is kept."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        try:
            return nested_objects(json.loads(cell))
        except ValueError:
            # NumPy prints no comma between two strings or objects, and Python would concatenate strings.
            with_commas = _QUOTED.sub(lambda match: match[1] + ("," if match[2] else ""), cell.strip())
            # Python's parser accepts a lone surrogate only as an escape.
            return nested_objects(ast.literal_eval(with_commas.encode(errors="backslashreplace").decode()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
