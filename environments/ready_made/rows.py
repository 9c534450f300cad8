"""Reading a dataset's rows as prompts, with the columns that TRL would give a reward function."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from envlib import MissingHeader, Record, read_rows

PROMPT_COLUMNS = ("prompt", "question", "problem")
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "answerkey", "reward_model.ground_truth")
_ROLES = ("system", "developer", "user", "assistant", "tool")

Prompt = str | list[dict[str, Any]]


@dataclass
class Row:
    """One task. `prompt` is a text or a chat, and `columns` has the row's values under the file's names."""

    id: str | int
    prompt: Prompt
    columns: dict[str, Any]
    golds: dict[str, list[str]] = field(default_factory=dict)
    """The accepted answers for each shipped reward."""
    choices: dict[str, str] = field(default_factory=dict)
    """The options of a multiple-choice question, by their letters."""

    def text(self) -> str:
        """Return what identifies the task. A system message does not, since it only gives instructions."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(str(turn["content"]) for turn in self.prompt if turn["role"] != "system")


def read_records(source: str, prompt_columns: Sequence[str], others: Iterable[str]) -> list[Record]:
    """Read every row. `others` are the further columns by which a CSV file's header is recognized."""
    try:
        return list(read_rows(source, list(dict.fromkeys([*prompt_columns, *others]))))
    except MissingHeader:
        for column in prompt_columns:  # the prompt may be the only column whose name is known
            with suppress(MissingHeader):
                return list(read_rows(source, [column]))
        raise


def row_of(record: Record, index: int, prompt_columns: Sequence[str]) -> Row:
    """Return a record as a task, or raise an error that names the row."""
    if record.find(*prompt_columns) is None:
        raise record.error(
            f"there is no prompt in {' or '.join(prompt_columns)}. The row has: "
            f"{', '.join(record.fields):.300}. If the prompt is in another column, set env.prompt_column"
        )
    prompt = record.need(*prompt_columns)
    if record.flat and _is_chat(parsed := record.find(*prompt_columns, nested=True)):
        prompt = parsed
    if _is_chat(prompt):
        prompt = [_message(record, number, message) for number, message in enumerate(prompt)]
    elif not isinstance(prompt, str):
        raise record.error(f"the prompt must be a text or a list of messages, but is {prompt!r:.60}")
    columns = dict(zip(record.names, record.fields.values(), strict=True))
    return Row(record.id(index, "id"), prompt, columns)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _message(record: Record, number: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a message in OpenAI's format. Parquet gives every message every key, with nulls for the rest."""
    message = {str(key).lower(): value for key, value in fields.items() if value is not None}
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if role not in _ROLES or not (isinstance(content, str | list) or message.get("tool_calls")):
        raise record.error(
            f"message {number} needs a content, and a role out of {', '.join(_ROLES)}, but is {fields!r:.80}"
        )
    return message | {"role": role, "content": content or ""}
