"""Reading a dump: the JSONL file of groups that the `process` command writes."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envlib.runtime.errors import DistaffError, first_line
from envlib.storage.journal import NEWEST_LINE_FORMAT, settings_path
from envlib.types.group import ScoredDataGroup

MAX_LINE_BYTES = 256 << 20


def read_dump(
    path: Path, start: int = 0, lines_before: int = 0, growing: bool = False
) -> Iterator[tuple[int, int, ScoredDataGroup]]:
    """Yield each group's line number, the offset at which its line ends, and the group itself.

    The file is never modified. To continue an earlier read, pass its last offset as `start` and its last line
    number as `lines_before`. If the file is `growing`, an incomplete last line is left for the next read.
    """
    if not path.is_file():
        raise DistaffError(f"there is no file {path}. `python ENVIRONMENT.py process` writes a dump")
    with path.open("rb") as file:
        file.seek(max(0, start - 1))
        if start and file.read(1) != b"\n":
            lines_before -= 1  # the earlier read ended before its last line's newline was written
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), lines_before + 1):
            where = f"{path}, line {number}"
            if len(line) == MAX_LINE_BYTES:
                raise DistaffError(f"{where} is longer than the limit, {MAX_LINE_BYTES >> 20} MiB")
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                group = _parse(text)
            except (ValueError, RecursionError) as error:
                if growing and not line.endswith(b"\n"):
                    return
                advice = "Save it as UTF-8" if b"\0" in text else "Fix it: a dump has one group per line"
                raise DistaffError(f"{where} is not a valid group: {_summary(error)}. {advice}") from None
            yield number, file.tell(), group


def dump_settings(path: Path) -> dict[str, Any]:
    """Return how a dump was made, or nothing if the dump or its `.settings` file is missing or unreadable."""
    try:
        return dict(json.loads(settings_path(path).read_bytes())["settings"]) if path.exists() else {}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def dump_model(path: Path) -> str | None:
    """Return the model that sampled a dump, if that is known."""
    model = dump_settings(path).get("model")
    return model if isinstance(model, str) else None


def _parse(text: bytes) -> ScoredDataGroup:
    fields = json.loads(text.decode())
    stated = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(stated, int) and stated > NEWEST_LINE_FORMAT:
        raise ValueError(f"it has format {stated}, which is newer than this Distaff")
    group = ScoredDataGroup.model_validate(fields)
    if not group.tokens:
        raise ValueError("it has no tokens")
    group.check()
    return group


def _summary(error: Exception) -> str:
    problem = error.errors()[0] if hasattr(error, "errors") else None
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" if problem else first_line(error)
