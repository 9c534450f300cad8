"""Making text valid Unicode, as tokenizers and JSON encoders need it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(value: T) -> T:
    """Replace each lone surrogate with U+FFFD, in a text or in all the texts of nested lists and dicts.

    A lone surrogate is half of a UTF-16 pair. JSON allows one, and text that was cut in an emoji has one.
    """
    return map_texts(_well_formed, value)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Return a copy of nested lists and dicts, with `change` applied to every text, including the keys."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, (list, tuple)):
        return [map_texts(change, item) for item in value]
    if isinstance(value, Mapping):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    return value


def _well_formed(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()  # the fastest way to find that a long text has none
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text  # a subclass of `str` keeps its type
