"""Keeping a control token that a text only spells out, such as `<|im_end|>`, from becoming the real token.

A control token is a special token, or any other added token with which the chat template delimits a turn.
Before the template runs, each one in the messages is swapped for a placeholder. Afterwards it is put back,
and its position is recorded in a `MarkedText`. At those positions it is tokenized as ordinary characters.
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, SupportsIndex
from weakref import WeakKeyDictionary

from envlib.runtime.unicode_text import map_texts, well_formed

Span = tuple[int, int]

# Digits pass through every filter of a template unchanged, and no text can know these ones.
_NONCE = str(10**30 + secrets.randbelow(10**30))
_PLACEHOLDER = re.compile(_NONCE + r"(\d{9})")
_TAG = re.compile(r"[<\[].+[>\]]")
_PLAIN_CHATS = (("user", "assistant", "user"), ("system", "user", "assistant"))


class MarkedText(str):
    """A text with the spans in which a control token is only text. `+` and slicing keep the spans."""

    literal: tuple[Span, ...]

    def __new__(cls, text: str, literal: Iterable[Span] = ()) -> Self:
        marked = super().__new__(cls, text)
        marked.literal = tuple(literal)
        return marked

    def __add__(self, other: str) -> "MarkedText":
        added = ((start + len(self), end + len(self)) for start, end in literal_spans(other))
        return MarkedText(str.__add__(self, well_formed(other)), [*self.literal, *added])

    def __radd__(self, other: str) -> "MarkedText":
        return MarkedText(well_formed(other)) + self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        if not isinstance(key, slice) or key.step is not None:
            return text
        first, last, _ = key.indices(len(self))
        spans = ((max(start, first) - first, min(end, last) - first) for start, end in self.literal)
        return MarkedText(text, [(start, end) for start, end in spans if start < end])


class Markup(MarkedText):
    """A text whose spans are final, even in a system message: its other control tokens are real ones."""


def literal_spans(text: str) -> tuple[Span, ...]:
    """Return the spans of a `MarkedText`. Any other text has none."""
    return text.literal if isinstance(text, MarkedText) else ()


class ControlTokens:
    """The control tokens of one tokenizer. Get them from `control_tokens`.

    Attributes:
        ids: The id of each control token.
        pattern: Matches a control token.
        delimiters: The tokens that begin or end a text or a turn. The others, such as tags around reasoning
            or an answer, are the model's to write.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._added = tokenizer.added_tokens_decoder
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._unknown_id = tokenizer.unk_token_id
        self._twin: tuple[Any, dict[int, list[int]]] | None = None
        plain_chats = _render_plain_chats(tokenizer)
        self.delimiters = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None} | {
            token.content
            for token in self._added.values()
            if token.content in plain_chats and (token.special or _TAG.fullmatch(token.content))
            if "think" not in token.content.lower()  # some templates give every reply an empty block
        }
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in self._added.items()
            if (token.special or token.content in self.delimiters) and token.content.strip()
        }
        self.pattern = re.compile(_any_of(self.ids) or "(?!)")

    def as_data(self, text: str) -> str:
        """Mark every control token in a text as literal, unless the text is `Markup`."""
        if isinstance(text, Markup):
            return text
        spans = [match.span() for match in self.pattern.finditer(text)]
        return MarkedText(text, spans) if spans else text

    def as_reply(self, text: str) -> str:
        """Mark the delimiters in an assistant's text as literal, unless the text has its marks already."""
        if isinstance(text, MarkedText):
            return text
        spans = [match.span() for match in self.pattern.finditer(text) if match[0] in self.delimiters]
        return MarkedText(text, spans) if spans else text

    def encode(self, tokenizer: Any, text: MarkedText) -> list[int]:
        """Tokenize a text. Only a control token that is outside its literal spans becomes that token's id."""
        literal = {position for span in text.literal for position in range(*span)}
        real = [match for match in self.pattern.finditer(text) if literal.isdisjoint(range(*match.span()))]
        pieces, numbers = _around(text, [match.span() for match in real]), [self.ids[m[0]] for m in real]
        if self._backend is None:  # a tokenizer written in Python encodes each piece separately in any case
            encoded = tokenizer(pieces, add_special_tokens=False, split_special_tokens=True, verbose=False)
            first, *rest = encoded["input_ids"]
            return first + [n for number, ids in zip(numbers, rest, strict=True) for n in (number, *ids)]
        twin, original_ids = self._twin_tokenizer()
        ids = twin.encode(_interleave(pieces, map(_alias, numbers))).ids
        return [original for number in ids for original in original_ids.get(number, (number,))]

    def start_offsets(self, text: str) -> list[int]:
        """Return the offset of each token of a text in which every control token is literal."""
        return [start for start, _ in self._twin_tokenizer()[0].encode(text).offsets]

    def _twin_tokenizer(self) -> tuple[Any, dict[int, list[int]]]:
        """Return a tokenizer that knows the control tokens only by aliases, and what its ids stand for.

        The twin reads a prompt in one piece. Encoding the pieces between the real tokens separately would add
        SentencePiece's prefix space to each, and would keep the whitespace that a token strips.
        """
        from tokenizers import AddedToken, Tokenizer

        if self._twin is None:
            backend: Any = self._backend
            twin = Tokenizer(backend.model)  # shares the vocabulary
            twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
            added = {
                number: AddedToken(_alias(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                if token.content in self.ids
                else token
                for number, token in self._added.items()
            }
            twin.add_tokens(list(added.values()))
            original_ids: dict[Any, list[Any]] = {
                twin.token_to_id(token.content): [number] for number, token in added.items()
            }
            for token, number in self.ids.items():
                # A unigram model finds a control token in its own vocabulary, so that one is spelt out.
                if twin.token_to_id(token) == number != self._unknown_id:
                    letters = map(twin.token_to_id, token)
                    original_ids[number] = [self._unknown_id if n is None else n for n in letters]
            self._twin = twin, original_ids
        return self._twin


class Placeholders:
    """Hides the literal control tokens of one chat from the template, and restores them in its output."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self.hidden: list[str] = []
        """The texts that have been hidden so far."""

    def in_data(self, value: Any) -> Any:
        """Hide every control token in a text, or in nested lists and dicts."""
        return map_texts(lambda text: self._hide(self._control.as_data(text)), value)

    def in_message(self, message: Any) -> Any:
        """Hide every control token in a message, except those that an assistant may write in its content."""
        if not isinstance(message, Mapping):
            return message
        content = message.get("content")
        if message.get("role") == "assistant":
            content = map_texts(lambda text: self._hide(self._control.as_reply(text)), content)
        else:
            content = self.in_data(content)
        if isinstance(content, list):
            self._hide_seams([part for part in content if isinstance(part, dict) and part.get("text")])
        return {key: content if key == "content" else self.in_data(value) for key, value in message.items()}

    def restore(self, rendered: str) -> str:
        """Put the hidden texts back into a template's output, and mark them as literal."""
        if not self.hidden:
            return rendered
        parts = _PLACEHOLDER.split(rendered)
        parts[1::2] = [self.hidden[int(index)] for index in parts[1::2]]
        ends = list(itertools.accumulate(map(len, parts)))
        return MarkedText("".join(parts), zip(ends[:-1:2], ends[1::2], strict=True))

    def _hide(self, text: str) -> str:
        if not isinstance(text, MarkedText):
            return text
        plain, indices = str(text), range(len(self.hidden), len(self.hidden) + len(text.literal))
        self.hidden += [plain[start:end] for start, end in text.literal]
        return _interleave(_around(plain, text.literal), (f"{_NONCE}{index:09d}" for index in indices))

    def _hide_seams(self, parts: list[dict[str, Any]]) -> None:
        """Hide the end of a text part where it would form a control token with the start of the next."""
        texts = [part["text"].strip() for part in parts]
        matches = self._control.pattern.finditer("".join(texts))
        inside = {position for match in matches for position in range(match.start() + 1, match.end())}
        for part, text, seam in zip(parts, texts, itertools.accumulate(map(len, texts)), strict=True):
            if text and seam in inside:
                end = len(part["text"].rstrip())
                part["text"] = self._hide(MarkedText(part["text"], [(end - 1, end)]))


_known: WeakKeyDictionary[Any, tuple[Any, ControlTokens]] = WeakKeyDictionary()
"""For each tokenizer, its control tokens, with its size and its chat template when they were found."""


def control_tokens(tokenizer: Any) -> ControlTokens:
    """Return a tokenizer's control tokens. They are found again if its tokens or its template change."""
    state = len(tokenizer), tokenizer.chat_template
    if (entry := _known.get(tokenizer)) is None or entry[0] != state:
        entry = _known[tokenizer] = state, ControlTokens(tokenizer)
    return entry[1]


def _render_plain_chats(tokenizer: Any) -> str:
    rendered = ""
    for roles in _PLAIN_CHATS:
        with contextlib.suppress(Exception):  # there may be no template, or it may refuse a system message
            chat = [{"role": role, "content": "a"} for role in roles]
            rendered += tokenizer.apply_chat_template(chat, tokenize=False)
    return rendered


def _any_of(words: Collection[str]) -> str:
    """Return a regular expression for the longest of the words. As a trie, it is fast for thousands."""
    groups = itertools.groupby(sorted(filter(None, words)), lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if "" in words and branches:
        return f"(?:{'|'.join(branches)})?"
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)


def _around(text: str, spans: Sequence[Span]) -> list[str]:
    """Return the pieces of a text before, between and after the spans."""
    plain, edges = str(text), [0, *itertools.chain.from_iterable(spans), len(text)]
    return [plain[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _interleave(pieces: list[str], separators: Iterable[str]) -> str:
    return pieces[0] + "".join(map(str.__add__, separators, pieces[1:]))


def _alias(number: int) -> str:
    return f"<{_NONCE}:{number}>"
