"""Questions about long documents, read from HotpotQA's and MemAgent's file layouts."""

import hashlib
import logging
import math
import unicodedata
from dataclasses import dataclass
from typing import Any

from envlib import DistaffError
from envlib.rows import Row, read_rows

log = logging.getLogger("distaff")


@dataclass(frozen=True)
class Question:
    id: str | int
    text: str
    answers: tuple[str, ...]
    document: str | tuple[str, ...]
    """One text to cut by tokens, or its chunks."""


def read_questions(source: str) -> list[Question]:
    return [_question(row, index) for index, row in enumerate(read_rows(source))]


def split_questions(questions: list[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Training and held-out questions. The split depends on their text alone, and so is the same under
    every seed and row order, and a repeated question stays on one side."""
    ordered = sorted(questions, key=_fingerprint)
    distinct = sorted({_fingerprint(question) for question in questions})
    held = set(distinct[: math.ceil(round(share * len(distinct), 9))])
    return [q for q in questions if _fingerprint(q) not in held], [
        q for q in ordered if _fingerprint(q) in held
    ]


def without(questions: list[Question], held_out: list[Question]) -> list[Question]:
    held = {_fingerprint(question) for question in held_out}
    kept = [question for question in questions if _fingerprint(question) not in held]
    if len(kept) < len(questions):
        log.warning(
            "%d training questions are in eval_data too, and are left out", len(questions) - len(kept)
        )
    return kept


def _fingerprint(question: Question) -> bytes:
    return hashlib.sha256(" ".join(question.text.lower().split()).encode(errors="replace")).digest()


def _question(row: Row, index: int) -> Question:
    text = _field(row, "question", "input", "prompt")
    if isinstance(text, list) and isinstance(text[0], dict):  # a chat of one message
        text = text[0].get("content")
    if not isinstance(text, str) or not text.strip():
        raise DistaffError(f"{row.where}: the question must be text, but is {text!r:.40}")
    answers = _field(row, "reward_model.ground_truth", "metadata.ground_truth", "answers", "answer", "label")
    answers = answers if isinstance(answers, list) else [answers]
    if not all(type(answer) in (str, int, float) and str(answer).strip() for answer in answers):
        raise DistaffError(f"{row.where}: each answer must be text or a number, but they are {answers!r:.60}")
    document = _document(row, _field(row, "context", "metadata.context"))
    identity = row.fields.get("_id", row.fields.get("id", index))
    return Question(
        identity, _composed(text), tuple(_composed(str(answer)) for answer in answers), _composed(document)
    )


def _composed(text: str) -> str:
    """Some systems save an accent apart from its letter. No reply would ever equal such an answer."""
    return unicodedata.normalize("NFC", text.strip())


def _field(row: Row, *paths: str) -> Any:
    """The first of these fields that has a value."""
    for path in paths:
        value: Any = row.fields
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if (value.strip() if isinstance(value, str) else value) not in (None, "", []):
            return value
    raise DistaffError(
        f"{row.where}: a value is needed in one of {', '.join(paths)}. The row has: {', '.join(row.fields)}"
    )


def _document(row: Row, context: Any) -> str:
    if isinstance(context, str):
        return context
    try:
        pairs = (
            zip(context["title"], context["sentences"], strict=True) if isinstance(context, dict) else context
        )
        paragraphs = [title + "\n" + "".join(sentences) for title, sentences in pairs]
    except (KeyError, TypeError, ValueError):
        paragraphs = []
    if not paragraphs:
        raise DistaffError(
            f"{row.where}: context must be text, pairs of a title and its sentences, or two lists of equal "
            "length called title and sentences"
        )
    return "\n\n".join(f"Document {number}:\n{text}" for number, text in enumerate(paragraphs, 1))
