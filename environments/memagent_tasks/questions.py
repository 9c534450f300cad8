"""Questions about long documents, read from HotpotQA's and MemAgent's file layouts."""

import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envlib import Record, Spool, fingerprint, read_rows

log = logging.getLogger("distaff")

ID_FIELDS = ("_id", "id")
COLUMNS = ("question", "input", "prompt", "answer", "answers", "label", "reward_model", "context", "metadata")


class Document(Protocol):
    """A long text that is loaded only when it is read."""

    def read(self) -> str: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Question:
    """One task: a question, its gold answers, and the document that answers it."""

    id: str | int
    text: str
    answers: tuple[str, ...]
    document: Document | tuple[str, ...]
    """Either one text that has yet to be split by tokens, or ready-made chunks."""
    documents: int | None = None
    """The number of paragraphs in the document, if the data gives it."""


def read_questions(source: str) -> list[Question]:
    spool, questions = Spool(), []
    for index, row in enumerate(read_rows(source, COLUMNS)):
        paragraphs = paragraphs_of(row)
        text = join_paragraphs(paragraphs) if paragraphs else _nfc(row.need("context", "metadata.context"))
        stated = str(row.find("num_docs", "metadata.num_docs", "extra_info.num_docs")).removesuffix(".0")
        count = len(paragraphs) or (int(stated) if stated.isdecimal() else None)
        questions.append(Question(row.id(index, *ID_FIELDS), *question_of(row), spool.put(text), count))
    return questions


def remove_held_out(questions: list[Question], held_out: Sequence[Question]) -> list[Question]:
    """Remove the questions that are also held out, and warn if there are any."""
    fingerprints = {fingerprint(question.text) for question in held_out}
    kept = [question for question in questions if fingerprint(question.text) not in fingerprints]
    if left_out := len(questions) - len(kept):
        log.warning("%d training questions are in eval_data too, and are left out", left_out)
    return kept


def question_of(row: Record) -> tuple[str, tuple[str, ...]]:
    """Return a row's question and all its gold answers."""
    text = row.need("question", "input", "prompt", nested=True)
    if isinstance(text, list) and isinstance(text[0], dict):  # a chat, perhaps with a system message first
        turns = [Record(row.where, turn) for turn in text if isinstance(turn, dict)]
        from_user = [turn for turn in turns if turn.find("role") == "user"]
        text = (from_user or turns)[0].find("content")
    if not isinstance(text, str) or not text.strip():
        raise row.error(f"the question must be text, but is {text!r:.40}")
    lists, singles = ("reward_model.ground_truth", "metadata.ground_truth", "answers"), ("answer", "label")
    answers = row.find(*lists, nested=True)
    answers = row.need(*lists, *singles) if answers is None else answers
    answers = answers if isinstance(answers, list) else [answers]
    if not all(type(answer) in (str, int, float) and str(answer).strip() for answer in answers):
        raise row.error(f"each answer must be text or a number, but they are {answers!r:.60}")
    return _nfc(text), tuple(_nfc(str(answer)) for answer in answers)


def paragraphs_of(row: Record) -> list[str]:
    """Return a raw HotpotQA row's paragraphs, or an empty list if its context is already one text."""
    paragraphs = (title + "\n" + "".join(sentences) for title, sentences in titled_sentences(row))
    return [unicodedata.normalize("NFC", paragraph) for paragraph in paragraphs]


def titled_sentences(row: Record) -> list[tuple[str, list[str]]]:
    """Return the title and the sentences of each of those paragraphs."""
    context: Any = row.need("context", "metadata.context", nested=True)
    if isinstance(context, str):
        return []
    try:
        if isinstance(context, dict):
            columns = Record(row.where, context)
            context = zip(columns.find("title"), columns.find("sentences"), strict=True)
        paragraphs = [(title, list(sentences)) for title, sentences in context]
    except (TypeError, ValueError):
        paragraphs = []
    if not paragraphs or not all(
        isinstance(text, str) for title, own in paragraphs for text in (title, *own)
    ):
        raise row.error(
            "context must be text, pairs of a title and its sentences, or two lists of equal length called "
            "title and sentences"
        )
    return paragraphs


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(f"Document {number}:\n{text}" for number, text in enumerate(paragraphs, 1))


def _nfc(text: str) -> str:
    """Normalize to NFC. No completion would match an answer whose accents are stored apart from letters."""
    return unicodedata.normalize("NFC", text.strip())
