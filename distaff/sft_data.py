"""The data of `distaff sft`: turning rows of `messages` into training samples, which are saved as a dump."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from envlib.config import RunConfig
from envlib.data.fingerprints.reads import Reads
from envlib.data.keys import key_name
from envlib.data.record import Record
from envlib.data.sources import read_rows
from envlib.policy.messages import joined_parts
from envlib.policy.prompts import one_call_at_a_time, prepare_chat
from envlib.policy.retokenize import tokenize_for_trainer
from envlib.policy.template_traits import template_traits
from envlib.policy.tools import for_template
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.model_fingerprints import json_digest, tokenizer_fingerprints
from envlib.runtime.pretrained import base_folder, load_tokenizer, model_folder, trusts_remote_code
from envlib.runtime.progress import progress_bar
from envlib.storage.dumps import dump_settings
from envlib.storage.files import atomic_write, write_text
from envlib.storage.journal import settings_path
from envlib.types.episode import NO_LOSS, Message
from envlib.types.group import ScoredDataGroup
from envlib.types.plain import plain_json

COLUMNS = ("messages",)
ROLES = ("system", "developer", "user", "assistant", "tool")


class _Sequence(NamedTuple):
    messages: list[Message]
    tokens: list[int]
    mask: list[int]


class ChatData:
    """A source of chats, and how they are tokenized.

    Attributes:
        digest: A fingerprint of the rows, and of the settings that decide their samples.
    """

    def __init__(self, source: str, config: RunConfig) -> None:
        self._source, self._model = source, config.required_model()
        # A later RL run must find the prompts that this one taught.
        self._options = next((env.get("chat_template_kwargs") or {} for env in config.env), {})
        self._max_model_len = config.inference.max_model_len
        with (reads := Reads()).recording():
            self._rows = sum(1 for _ in read_rows(source, COLUMNS))
        self.digest = json_digest([reads.rows[source], self._options, self._max_model_len])

    def save(self, path: Path) -> str | None:
        """Write a dump with one group for each row, unless it exists. Return a warning of rows left out."""
        tokenizer_digest = json_digest(tokenizer_fingerprints(model_folder(self._model, weights=False)))
        settings = dump_settings(path)
        if (settings.get("data"), settings.get("tokenizer")) != (self.digest, tokenizer_digest):
            settings_path(path).unlink(missing_ok=True)
            settings = {"data": self.digest, "tokenizer": tokenizer_digest, "warning": self._write(path)}
        settings |= {"command": "sft", "model": self._model}
        write_text(settings_path(path), json.dumps({"format": 1, "settings": settings}, indent=1))
        return settings["warning"]

    def _write(self, path: Path) -> str | None:
        tokenizer, limit, too_long = load_tokenizer(self._model), self._context_length(), []
        with atomic_write(path) as file, progress_bar("tokenizing", "rows", self._rows) as progress:
            for number, record in enumerate(read_rows(self._source, COLUMNS), 1):
                group = group_of_row(tokenizer, record, self._options)
                group.env, group.key = path.stem, str(number)
                if limit and max(map(len, group.tokens)) > limit:
                    too_long.append(record.where)
                else:
                    file.write(group.model_dump_json(exclude_none=True) + "\n")
                progress.update()
            if not too_long:
                return None
            problem = (
                f"{len(too_long):,} of {self._rows:,} rows are left out, because they have more than the "
                f"context's {limit:,} tokens (inference.max_model_len). The first is {too_long[0]}"
            )
            if len(too_long) == self._rows:
                raise DistaffError(problem)
        return problem

    def _context_length(self) -> int | None:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(base_folder(self._model), trust_remote_code=trusts_remote_code())
        return self._max_model_len or getattr(config.get_text_config(), "max_position_embeddings", None)


def group_of_row(tokenizer: Any, record: Record, options: dict[str, Any]) -> ScoredDataGroup:
    """Return a row as a group of one episode, in which the assistant's tokens are trained.

    Each reply is trained after the prompt that the model would be given for it. A chat is one sequence,
    unless the template rewrites earlier turns, as it does when it drops their reasoning.
    """
    chat = [_message(record, n, message) for n, message in enumerate(_list_of(record, "messages", True), 1)]
    if _is_trained(chat[0]) or not any(map(_is_trained, chat)):
        raise record.error("messages must have an assistant's reply to train on, and a prompt before it")
    if not isinstance(own_options := record.find("chat_template_kwargs", nested=True) or {}, dict):
        raise record.error("chat_template_kwargs must be an object")
    tools, sequences = _list_of(record, "tools"), list[_Sequence]()
    try:
        for turn in _turns(tokenizer, chat, tools, options | own_options):
            if sequences and turn.tokens[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                earlier = sequences.pop().mask
                turn.mask[: len(earlier)] = earlier
            sequences.append(turn)
        group = ScoredDataGroup(
            tokens=[sequence.tokens for sequence in sequences],
            masks=[sequence.mask for sequence in sequences],
            messages=[plain_json(sequence.messages) for sequence in sequences],
            scores=[1.0] * len(sequences),
            episodes=[0] * len(sequences),
        )
        group.check()
    except (jinja2.TemplateError, DistaffError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise record.error(f"the chat template cannot write this chat: {first_line(error)}") from None
    return group


def _turns(
    tokenizer: Any, chat: list[Message], tools: list[Any], options: dict[str, Any]
) -> Iterator[_Sequence]:
    """Yield the chat up to each reply that is trained on, with only that reply in its mask."""
    has_calls = any("tool_calls" in message for message in chat)
    if has_calls and not template_traits(tokenizer, options, bool(tools)).takes_several_calls:
        chat = list(one_call_at_a_time(for_template(chat)))
    for end in (end for end, message in enumerate(chat, 1) if _is_trained(message)):
        messages, with_tools = prepare_chat(tokenizer, chat[:end], tools, options)
        sample = tokenize_for_trainer(tokenizer, messages, chat_template_kwargs=with_tools)
        if all(label == NO_LOSS for label in sample["masks"]):
            raise ValueError(f"it drops message {end}")
        yield _Sequence(chat[:end], sample["tokens"], sample["masks"])


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _list_of(record: Record, name: str, needed: bool = False) -> list[dict[str, Any]]:
    """Return a field that is a list of objects. Datasets often hold one as JSON text, in any format."""
    as_text = Record(record.where, record.fields, flat=True)
    value = as_text.need(name, nested=True) if needed else as_text.find(name, nested=True) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise record.error(f"{name} must be a list of objects, but is {value!r:.60}")
    return value


def _message(record: Record, number: int, fields: dict[str, Any]) -> Message:
    """Return a message in OpenAI's format. Parquet gives every message every key, with nulls for the rest."""
    message = {key_name(key): value for key, value in fields.items() if value is not None}
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    with suppress(LookupError, TypeError):  # a part without its text is reported below
        content = joined_parts(content)
    if role not in ROLES:
        raise record.error(
            f"the role of message {number} must be one of {', '.join(ROLES)}, but is {role!r:.40}"
        )
    if not isinstance(content, str) or not ("content" in message or message.get("tool_calls")):
        raise record.error(
            f"the content of message {number} must be text, but is {message.get('content')!r:.60}"
        )
    if message.get("weight", 1) not in (0, 1):
        raise record.error(f"the weight of message {number} must be 0 or 1, but is {message['weight']!r:.40}")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message | {"role": role, "content": content}
