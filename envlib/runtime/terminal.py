"""Making text from a user's data or from a model safe to show in a terminal."""

import re

# The C0 controls except tab and line feed, DEL, the C1 controls, the marks that reorder bidirectional text,
# Unicode's own line breaks, and lone surrogates, which no stream can encode.
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str, newline: str = r"\n") -> str:
    r"""Replace each control character with its escape in Python, such as `\x1b`.

    Args:
        text: Any text.
        newline: What each line feed becomes. By default, the result is one line.
    """
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", newline)
