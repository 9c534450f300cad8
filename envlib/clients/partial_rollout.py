"""Partial rollouts: continuing a completion that a weight update or a server's death has aborted."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from envlib.types.episode import Completion, check_lengths
from envlib.types.routed_experts import RoutedExperts, join_routed_experts

ABORTED = "abort"


@dataclass(kw_only=True)
class Segment:
    """The part of a completion that one request returned."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = ABORTED
    stop_reason: str | int | None = None
    routes: RoutedExperts | None = None
    """The routed experts of each input token, starting at the first token of the prompt."""


class PartialCompletion:
    """Joins segments into one completion, which ends where it would have ended had it never been aborted.

    Segments are only appended. A later one never rewrites the tokens of an earlier one.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        max_tokens: int,
        stop: Sequence[str],
        decode: Callable[[list[int]], str],
        is_special: Callable[[int], bool] = lambda token: False,
    ) -> None:
        self._is_special = is_special
        self._prompt_ids, self._max_tokens, self._stop, self._decode = prompt_ids, max_tokens, stop, decode
        self.joined = Segment()
        self.checks_stop_strings = False
        """Set when a server was not sent every stop string, so that even a single segment is searched."""
        self._first_text = ""

    @property
    def done(self) -> bool:
        return self.joined.finish_reason != ABORTED

    @property
    def next_prompt(self) -> list[int]:
        return self._prompt_ids + self.joined.token_ids

    @property
    def remaining_tokens(self) -> int:
        return self._max_tokens - len(self.joined.token_ids)

    def add(self, segment: Segment) -> None:
        """Append a segment. The completion ends at its first stop string, even if the server missed that."""
        joined, input_count = self.joined, len(self.next_prompt) + len(segment.token_ids) - 1
        check_lengths(segment.token_ids, segment.logprobs, segment.versions)
        if segment.routes is not None and len(segment.routes) < input_count:
            raise ValueError(f"{input_count} input tokens came with routed experts for {len(segment.routes)}")
        is_first = not joined.token_ids
        joined.token_ids += segment.token_ids
        joined.logprobs += segment.logprobs
        joined.versions += segment.versions
        routed_experts = None if segment.routes is None else segment.routes[:input_count]
        joined.routes = join_routed_experts(joined.routes, routed_experts)
        joined.finish_reason, joined.stop_reason = segment.finish_reason, segment.stop_reason
        if is_first:
            joined.text = self._first_text = segment.text
        is_whole = is_first and self.done
        if not is_whole or (self.checks_stop_strings and self._has_stop(len(joined.token_ids))):
            self._redecode()

    def completion(self) -> Completion:
        joined = self.joined
        return Completion(
            text=joined.text,
            prompt_ids=self._prompt_ids,
            token_ids=joined.token_ids,
            logprobs=joined.logprobs,
            versions=joined.versions,
            finish_reason=joined.finish_reason,
            routes=joined.routes,
        )

    def _redecode(self) -> None:
        """Recompute the text and the finish reason from all the tokens.

        A character or a stop string may straddle two segments, and a server sees only its own segment.
        """
        joined, count = self.joined, len(self.joined.token_ids)
        if isinstance(joined.stop_reason, str):
            # After an abort inside a character, vLLM also matches stop strings in the prompt. Check below.
            joined.finish_reason = ABORTED
        # The name of a special token that ends the completion is not searched for stop strings.
        ends_at_special = joined.finish_reason == "stop" and count and self._is_special(joined.token_ids[-1])
        if self._has_stop(count - 1 if ends_at_special else count):
            count = bisect.bisect(range(count), False, key=self._has_stop)
            text = self._text(count)
            joined.text, joined.finish_reason = text[: self._stop_index(text)], "stop"
            del joined.token_ids[count:], joined.logprobs[count:], joined.versions[count:]
            joined.routes = None if joined.routes is None else joined.routes[: len(self.next_prompt) - 1]
        elif joined.finish_reason == "stop":
            joined.text = self._text(count - 1)  # an end token is in the ids, and not in the text
        elif self.remaining_tokens <= 0 or self.done:
            joined.text, joined.finish_reason = self._text(count), "length"

    def _text(self, count: int) -> str:
        text = self._decode(self.joined.token_ids[:count])
        # SentencePiece drops a leading space. The server keeps it, because it decodes after the prompt.
        return " " + text if text and self._first_text.startswith(" " + text[0]) and text[0] != " " else text

    def _has_stop(self, count: int) -> bool:
        return bool(self._stop) and self._stop_index(self._text(count)) is not None

    def _stop_index(self, text: str) -> int | None:
        return min((index for stop in self._stop if (index := text.find(stop)) >= 0), default=None)
