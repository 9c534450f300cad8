"""Finding the calls that sampled the trained tokens of a sequence, which a hook has built by hand."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from envlib.types.episode import NO_LOSS
from envlib.types.sampled_calls import SampledCall

_NOT_FOUND = -1


class Match(NamedTuple):
    """A call that may have sampled a part of a run of trained tokens."""

    call: SampledCall
    part: range
    """The positions of that part. All the matches of one run count in tokens, or all in characters."""


class CallMatcher:
    """Matches sequences to the calls of their task: by token ids where it can, and otherwise by text."""

    def __init__(self, calls: Sequence[SampledCall], tokenizer: Any) -> None:
        self._calls, self._tokenizer = calls, tokenizer
        self._text, self._prompt_texts = cache(self._text_of), cache(self._prompt_texts_of)

    def matches(
        self, tokens: list[int], mask: list[int], logprobs: list[float] | None
    ) -> Iterator[list[Match]]:
        """Yield the best matches for each run of trained tokens that has any."""
        edges = np.flatnonzero(np.diff(np.asarray(mask) != NO_LOSS, prepend=False, append=False))
        before, decoded = "", 0
        for start, end in edges.reshape(-1, 2).tolist():
            if not (matches := self._by_ids(tokens, logprobs, start, end)):
                before, decoded = before + self._decode(tokens[decoded:start], special=True), start
                matches = self._by_text(before, tokens[start:end])
            if matches:
                yield matches

    def _by_ids(self, tokens: list[int], logprobs: list[float] | None, start: int, end: int) -> list[Match]:
        """Match the calls whose prompt and completion the sequence starts with, unless it ends sooner."""
        same_ids: list[Match] = []
        same_logprobs: list[Match] = []
        for call in self._calls:
            first = len(call.prompt_ids)
            last = min(first + len(call.token_ids), end)
            if not (part := range(max(first, start), last)):
                continue
            if tokens[first:last] == call.token_ids[: last - first] and tokens[:first] == call.prompt_ids:
                same_ids.append(Match(call, part))
                if logprobs and logprobs[first:last] == call.logprobs[: last - first]:
                    same_logprobs.append(Match(call, part))
        return same_logprobs or same_ids

    def _by_text(self, before: str, ids: list[int]) -> list[Match]:
        """Match by text, which the hook may have cut or added to. `before` is the text before `ids`."""
        trained, text = self._decode(ids, special=True), self._decode(ids, special=False).strip()
        ranked: list[tuple[tuple[int, bool], Match]] = []
        for call in self._calls:
            if (sampled := self._text(call)) is None:
                continue
            if sampled not in text and sampled in trained:  # the server has kept special tokens in the text
                sampled = text
            shorter, longer = sorted([sampled, text], key=len)
            if shorter not in longer or (longer and not shorter):
                continue
            # Without its prompt, a judge's short verdict could turn up in any text by chance.
            prompt_end = self._prompt_end(call, before, trained)
            if prompt_end != _NOT_FOUND or 2 * len(shorter) >= len(longer):
                first = max(0, text.find(sampled))
                ranked.append(
                    ((prompt_end, sampled == text), Match(call, range(first, first + len(shorter))))
                )
        if not ranked:  # the hook has rewritten the completion, so only its prompt is left to go by
            for call in self._calls:
                if (prompt_end := self._prompt_end(call, before, trained)) != _NOT_FOUND:
                    ranked.append(((prompt_end, False), Match(call, range(len(text)))))
        best = max((rank for rank, _ in ranked), default=None)
        return [match for rank, match in ranked if rank == best]

    def _prompt_end(self, call: SampledCall, before: str, trained: str) -> int:
        """Return how far into `before` a call's prompt reaches, which tells the turns of a chat apart."""
        context, end = before + trained, _NOT_FOUND
        for text in self._prompt_texts(call):
            if not 0 <= (start := context.find(text, max(end, 0))) < len(before):
                return _NOT_FOUND
            end = start + len(text)
        return min(end, len(before.rstrip()))

    def _text_of(self, call: SampledCall) -> str | None:
        text = self._decode(call.token_ids, special=False) if call.token_ids else call.text
        return text and text.strip()

    def _prompt_texts_of(self, call: SampledCall) -> list[str]:
        texts = call.prompt_texts or [self._decode(call.prompt_ids, special=True)]
        return [text.strip() for text in texts if text.strip()]

    def _decode(self, ids: list[int], special: bool) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
