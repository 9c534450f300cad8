"""The shipped rewards of `env.type: dataset`: exact match, multiple choice and mathematical equivalence."""

import re
import string
from decimal import Decimal
from typing import Any

from environments.ready_made.rows import Row
from envlib import Record, run_in_process

SHIPPED = ("exact_match", "multiple_choice", "math_verify")
MATH_SECONDS = 10.0

_NUMBER = re.compile(r"[+-]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[+-]?\d{1,3})?")
_NO_VALUE = re.compile(r"nan|#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)|NaN")
_MARKER = re.compile(r"^####(?!#)|\banswer\**(?: is\b\**:?|:)", re.IGNORECASE | re.MULTILINE)
_LEADING_LETTER = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Za-z])(?:[)\]]|[.:,](?=\s)|$)")
_MARKED_LETTER = re.compile(r"(?<![\w.])([A-Z])(?:\)|\.(?=\s|$)|$)", re.MULTILINE)


def final_answer(text: str) -> str:
    """Return the last `<answer>`, else the last `\\boxed{}`, else the line after a marker, else the text."""
    inside, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in inside:
        text = inside.rpartition("<answer>")[2]
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for position, character in enumerate(rest if boxed else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return re.sub(r"^\\text(?:bf)?\{(.*)\}$", r"\1", rest[:position].strip())
    if markers := list(_MARKER.finditer(text)):
        return text[markers[-1].end() :].lstrip("* \t\n").partition("\n")[0].strip()
    return text.strip()


def _canonical(text: str) -> str | Decimal:
    """Ignore case, spacing, bold type and a final full stop. Signs and decimal points still count."""
    text = " ".join(text.casefold().split()).removesuffix(".").removeprefix("**").removesuffix("**")
    text = text.removesuffix(".")
    is_code = len(text) > 1 and text[0] == "0" and text[1].isdigit()  # such as 007, or a string of bits
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) and not is_code else text


def chosen_letter(text: str, choices: dict[str, str]) -> str | None:
    """Return the option that a reply picks, by its letter or its text. Picking several picks none."""
    answer = final_answer(text).replace("*", "").strip().removesuffix(".")
    by_text = [letter for letter, choice in choices.items() if _canonical(choice) == _canonical(answer)]
    if not (leading := _LEADING_LETTER.match(answer)):
        return by_text[0] if by_text else None
    letter = leading[1].upper()
    if by_text and letter not in choices:
        return by_text[0]
    rest = answer[leading.end() :].strip().removeprefix(choices.get(letter, "").removesuffix("."))
    others = set(_MARKED_LETTER.findall(rest)) & set(choices or string.ascii_uppercase[:10])
    return None if others - {letter} else letter


async def shipped_reward(name: str, text: str, row: Row, timeout: float | None) -> float:
    """Return 1 if a reply is right and 0 if it is wrong. `text` is the reply without its reasoning."""
    golds = row.golds[name]
    if name == "math_verify":
        from environments.ready_made.math_equivalence import equivalent

        if "</answer>" in text and "$" not in final_answer(text):
            text = f"${final_answer(text)}$"
        return float(await run_in_process(equivalent, text, golds, timeout=timeout or MATH_SECONDS))
    if name == "multiple_choice":
        return float(chosen_letter(text, row.choices) in golds)
    return float(not {_canonical(final_answer(text)), _canonical(text)}.isdisjoint(map(_canonical, golds)))


def add_golds(row: Row, record: Record, name: str, columns: tuple[str, ...]) -> None:
    """Read the answers that a shipped reward accepts, and add any options to the prompt."""
    if (value := record.find(*columns)) is None:
        raise record.error(
            f"{name} needs an answer in {' or '.join(columns)}. The row has: "
            f"{', '.join(record.fields):.300}. If the answer is in another column, set env.answer_column"
        )
    listed = record.find(*columns, nested=True)  # in a CSV cell, `[0, 1]` is more likely an interval
    if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
        value = listed
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float | Decimal) and item == item for item in values):
        raise record.error(f"the answer must be a text, a number or a list of them, but is {value!r:.60}")
    if record.flat and _NO_VALUE.fullmatch(str(value).strip()):
        raise record.error(f"the answer is {value!r}, which a spreadsheet writes for a missing value")
    if name == "multiple_choice":
        row.choices = _choices(record)
        row.golds[name] = [_gold_letter(record, item, row.choices) for item in values]
        _show_choices(row)
    else:
        texts = [format(Decimal(str(item)), "f") if type(item) is float else str(item) for item in values]
        row.golds[name] = [final_answer(text) for text in texts]
    if not all(row.golds[name]):
        raise record.error(f"an answer is empty: {value!r:.60}")


def _choices(record: Record) -> dict[str, str]:
    choices = record.find("choices.text", "choices", "options", nested=True) or []
    if isinstance(choices, dict) and "".join(choices).upper() == string.ascii_uppercase[: len(choices)]:
        choices = list(choices.values())
    if not isinstance(choices, list) or len(choices) > 26 or any(isinstance(c, dict | list) for c in choices):
        raise record.error(f"the choices must be a list of up to 26 texts, but are {choices!r:.60}")
    return dict(zip(string.ascii_uppercase, map(str, choices), strict=False))


def _gold_letter(record: Record, gold: Any, choices: dict[str, str]) -> str:
    letters, text = list(choices or string.ascii_uppercase), str(gold).strip()
    labels = list(map(str, record.find("choices.label", nested=True) or []))
    if text in labels[: len(letters)]:
        return letters[labels.index(text)]
    if (letter := text.strip("().").upper()) in letters:
        return letter
    meanings = {letters[int(text)]} if choices and text.isdecimal() and int(text) < len(letters) else set()
    if not (meanings and isinstance(gold, int)):
        meanings |= {letter for letter, choice in choices.items() if _canonical(choice) == _canonical(text)}
    if len(meanings) != 1:
        problem = f"could mean {' or '.join(sorted(meanings))}" if meanings else "is none of the options"
        raise record.error(f"the answer {gold!r:.40} {problem}. Give the option's letter")
    return meanings.pop()


def _show_choices(row: Row) -> None:
    """Add the options to the prompt, unless it lists them already."""
    shown = row.text()
    if all(re.search(rf"\b{key}\W+{re.escape(choice)}", shown) for key, choice in row.choices.items()):
        return
    listing = "\n\n" + "\n".join(f"{letter}. {choice}" for letter, choice in row.choices.items())
    if isinstance(row.prompt, str):
        row.prompt += listing
        return
    last = max((n for n, turn in enumerate(row.prompt) if turn["role"] == "user"), default=-1)
    content = row.prompt[last]["content"]
    row.prompt[last]["content"] = content + (
        listing if isinstance(content, str) else [{"type": "text", "text": listing}]
    )
