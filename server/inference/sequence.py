"""One completion in progress: its tokens, its text and its stop conditions."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream

from envlib.types.routed_experts import RoutedExperts
from server.inference.adapters import Adapter


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one sequence is sampled, and when it stops."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    top_logprobs: int = 0
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    end_ids: frozenset[int] = frozenset()
    """The model's own EOS tokens."""
    adapter: Adapter | None = None
    skip_special_tokens: bool = True
    """Whether the text leaves out all special tokens. It never has the token that ends the completion."""


@dataclass(frozen=True)
class Token:
    """A token with its log-probability, its top alternatives, and the weight version that sampled it."""

    id: int
    logprob: float
    alternatives: list[tuple[int, float]] = field(default_factory=list)
    version: str = ""


@dataclass(frozen=True)
class OutputDelta:
    """A whole completion or, in a stream, the part that is new since the previous delta."""

    index: int
    start: int
    """How many of the completion's tokens were in earlier deltas."""
    tokens: list[Token]
    text: str
    finish_reason: str | None
    stop_reason: str | int | None
    cached_tokens: int
    routed_experts: RoutedExperts | None = None


class Sequence:
    """A prompt and its growing completion. The engine appends tokens, and the output goes to `deliver`."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: SamplingParams,
        seed: int | None,
        tokenizer: Any,
        deliver: Callable[[OutputDelta | Exception], None],
        stream: int = 0,
    ) -> None:
        """`stream` is the number of tokens in each delta after the first. With 0, there is one delta."""
        self.ids = list(prompt)
        """The prompt and the completion so far."""
        self.prompt_length = len(prompt)
        """Where the prompt ends. If this continues an aborted completion, it is where the first one ended."""
        self.max_length = len(prompt) + sampling.max_tokens
        self.sampling, self.deliver = sampling, deliver
        # Each sequence has its own generator, so that its seed gives the same completion in any batch.
        self.random = random.Random(seed)
        self.cached_tokens = 0
        self.routed_experts: RoutedExperts | None = None
        """A buffer for `max_length` tokens, which is filled as they are computed."""
        self.done = False
        self._index, self._tokenizer, self._stream = index, tokenizer, stream
        self._completion: list[Token] = []
        self._text, self._sent_tokens, self._sent_text = "", 0, 0
        skip = sampling.skip_special_tokens
        self._decoder = DecodeStream(skip_special_tokens=skip) if stream or sampling.stop else None

    def skip_draws(self, count: int) -> None:
        """Continue a completion whose first `count` tokens end the prompt, as if it had not been aborted."""
        self.prompt_length -= count
        for _ in range(count):
            self.random.random()

    def append(self, token: Token) -> None:
        """Add a sampled token, check the stop conditions, and deliver any output that is due."""
        self.ids.append(token.id)
        self._completion.append(token)
        if token.id in self.sampling.end_ids or token.id in self.sampling.stop_ids:
            self._text = self._decode(self._completion[:-1])
            self._send_last("stop", None if token.id in self.sampling.end_ids else token.id)
        elif (stop := self._detokenize(token.id)) is not None:
            self._send_last("stop", stop)
        elif len(self.ids) >= self.max_length:
            self.finish("length")
        elif self._stream and (len(self._completion) - 1) % self._stream == 0:
            # Hold back text that may turn out to be the beginning of a stop string.
            withheld = max(map(len, self.sampling.stop), default=1) - 1
            self._send(max(self._sent_text, len(self._text) - withheld), None, None)

    def finish(self, reason: str) -> None:
        """End the completion with the tokens that it has so far. `reason` is its `finish_reason`."""
        self._text = self._decode(self._completion)
        self._send_last(reason, None)

    def _detokenize(self, token: int) -> str | None:
        """Add a token's text. If that completes a stop string, truncate the text there and return it."""
        if self._decoder is None:
            return None
        length = len(self._text)
        self._text += self._decoder.step(self._tokenizer.backend_tokenizer, token) or ""
        starts = {stop: self._text.find(stop, max(0, length - len(stop) + 1)) for stop in self.sampling.stop}
        if not (matches := [(start, stop) for stop, start in starts.items() if start >= 0]):
            return None
        position, stop = min(matches)
        self._text = self._text[:position]
        return stop

    def _decode(self, tokens: list[Token]) -> str:
        ids = [token.id for token in tokens]
        return self._tokenizer.backend_tokenizer.decode(ids, self.sampling.skip_special_tokens)

    def _send_last(self, reason: str, stop_reason: str | int | None) -> None:
        self.done = True
        self._send(len(self._text), reason, stop_reason)

    def _send(self, text_end: int, reason: str | None, stop_reason: str | int | None) -> None:
        start, text = self._sent_tokens, self._text[self._sent_text : text_end]
        self._sent_tokens, self._sent_text = len(self._completion), text_end
        tokens, experts = self._completion[start:], None
        if self.routed_experts is not None and tokens and not self._stream:
            experts = self.routed_experts[: len(self.ids) - 1]
        self.deliver(
            OutputDelta(self._index, start, tokens, text, reason, stop_reason, self.cached_tokens, experts)
        )
