"""Matching names in any letter case, while the keys of the user's objects stay as they were written."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import is_dataclass
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

log = logging.getLogger("distaff")


def key_name(key: object) -> str:
    """Normalize a column name to lower case, with underscores for spaces and no byte order mark."""
    return "_".join(str(key).replace("\ufeff", "").lower().split())


def field_names(keys: Iterable[str]) -> list[str]:
    """Apply `key_name` to a row's keys. Keys that would become equal, such as `x` and `X`, are left alone."""
    pairs = [(key, key_name(key)) for key in keys]
    counts = Counter(dict(pairs).values())
    return [name if counts[name] == 1 else key for key, name in pairs]


def matching_keys(container: dict[Any, Any], name: str) -> list[Any]:
    """Return `name` if it is a key, or else the keys that differ from it only as `key_name` allows."""
    if name in container:
        return [name]
    normalized = key_name(name)
    return [key for key in container if key_name(key) == normalized]


class NestedObject(dict[Any, Any]):
    """An object inside a field, which has a key that is not in lower case.

    It holds the keys as they were written, so comparison, iteration, `in` and JSON are exact. Environments
    written for release 0.1.0 ask for `turn["role"]` where the file has `Role`, so `[]` and `get` also answer
    to a key's `key_name`. They warn when they do, because a grader may have meant an exact lookup.
    """

    def __missing__(self, name: Any) -> Any:
        keys = [key for key in self if key_name(key) == name]
        if len(keys) != 1:
            raise KeyError(name)
        _warn_of_other_spelling(name, keys[0])
        return self[keys[0]]

    def get(self, name: Any, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


@lru_cache(maxsize=1024)
def _warn_of_other_spelling(name: str, key: object) -> None:
    log.warning(
        "the environment asked an object in the data for %r, and got the value of its key %r. Spell the key "
        "as the data does, or use dict(...) of the object for exact lookups",
        name,
        key,
    )


def nested_objects(value: Any) -> Any:
    """Return an equal value, in which each dict that needs to be one is a `NestedObject`."""
    if isinstance(value, dict):
        items = {key: nested_objects(item) for key, item in value.items()}
        return items if all(key == key_name(key) for key in items) else NestedObject(items)
    return [nested_objects(item) for item in value] if isinstance(value, list) else value


def match_declared_names(value: Any, annotations: Iterable[Any]) -> Any:
    """Spell the keys that name the fields of a nested model as that model does. Other keys are kept.

    Args:
        value: A value that pydantic is about to validate.
        annotations: The types that the value may have.
    """
    if not isinstance(value, list | dict):
        return value
    types = [option for annotation in annotations for option in alternatives(annotation)]
    item_types = [argument for option in types for argument in get_args(option)]
    if isinstance(value, list):
        return [match_declared_names(item, item_types) for item in value]
    declared = {name: hint for option in types for name, hint in declared_fields(option).items()}
    names = {keys[0]: name for name in declared if len(keys := matching_keys(value, name)) == 1}
    names |= {name: name for name in declared if name in value}
    return {
        names.get(key, key): match_declared_names(
            item, [declared[names[key]]] if key in names else item_types
        )
        for key, item in value.items()
    }


def alternatives(annotation: Any) -> list[Any]:
    """Return the types that an annotation allows, without its unions and `Annotated` wrappers."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [option for argument in arguments for option in alternatives(argument)]
    return [annotation]


def declared_fields(annotation: Any) -> dict[str, Any]:
    """Return the type of each field of a pydantic model, a dataclass or a `TypedDict`. Others have none."""
    if not isinstance(annotation, type):
        return {}
    if issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return get_type_hints(annotation) if is_dataclass(annotation) or issubclass(annotation, dict) else {}
