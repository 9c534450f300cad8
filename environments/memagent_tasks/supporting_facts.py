"""HotpotQA's supporting facts: the sentences from which a question's answer follows."""

import unicodedata
from typing import Any

from environments.memagent_tasks.questions import titled_sentences
from envlib import Record


def supporting_facts(row: Record) -> dict[int, str]:
    """Return the title and the supporting sentences of each supporting paragraph, by its index in the row.

    A few of HotpotQA's rows name a sentence that their paragraph lacks. That paragraph is still supporting.
    """
    named: Any = row.need("supporting_facts", nested=True)
    try:
        if isinstance(named, dict):
            columns = Record(row.where, named)
            named = zip(columns.find("title"), columns.find("sent_id"), strict=True)
        pairs = {(str(title), int(number)) for title, number in named}
    except (TypeError, ValueError, OverflowError):
        raise row.error(
            "supporting_facts must be pairs of a title and a sentence's number, or two lists of equal length "
            "called title and sent_id"
        ) from None
    paragraphs, wanted = titled_sentences(row), {title for title, _ in pairs}
    if missing := sorted(wanted - {title for title, _ in paragraphs}):
        raise row.error(
            f"the supporting paragraph {missing[0]!r:.60} is not in the context. Check the title's "
            "spelling, and use HotpotQA's training set or its distractor setting"
        )
    facts = {}
    for index, (title, sentences) in enumerate(paragraphs):
        if title in wanted:
            chosen = [text.strip() for number, text in enumerate(sentences) if (title, number) in pairs]
            facts[index] = unicodedata.normalize("NFC", " ".join([f"{title}:", *chosen]))
    return facts
