"""Replacing lone surrogates. JSON text and Python strings can hold them, but UTF-8 cannot encode them."""

from typing import Any


def replace_surrogates(value: Any) -> Any:
    """Return a copy of a text, or of nested lists and dicts, with U+FFFD in place of each lone surrogate.

    Two surrogates that form a pair become the character that they stand for.
    """
    if isinstance(value, str):
        try:
            value.encode()  # the fastest way to find that a long text has none
        except UnicodeEncodeError:
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value
    if isinstance(value, dict):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [replace_surrogates(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
