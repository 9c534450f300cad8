"""The reward: how much some reasoning lowers a frozen model's perplexity of the true punchline."""

import asyncio
import math
from statistics import fmean
from typing import Any, Protocol

from environments.punchline_tasks.posts import Joke
from envlib import PromptTooLong, encode

BATCH_TOKENS = 4096
"""Tokens in a batch, padding included. A longer text gets a batch to itself."""

Text = tuple[list[int], list[int]]
"""The token ids of a context, and of the continuation to score."""


class Scorer(Protocol):
    """A frozen language model. `context` is its context length, if that is known."""

    tokenizer: Any
    context: int | None

    async def logprobs(self, texts: list[Text]) -> list[list[float]]:
        """Return the log-probability of each token of each continuation."""


class Judge:
    """Computes rewards. It batches the requests of concurrent episodes, and caches each joke's baseline."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._baselines: dict[tuple[str, str], asyncio.Future[float]] = {}
        self._waiting: list[tuple[Text, asyncio.Future[float]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def reward(self, joke: Joke, reasoning: str) -> float:
        """Return max(0, 1 - perplexity with the reasoning / perplexity without it)."""
        question = f"Question: {joke.question}\n"
        reasoned = self._mean_logprob(f"{question}Reasoning: {reasoning}\nAnswer:", joke.punchline)
        key = joke.question, joke.punchline
        if (cached := self._baselines.get(key)) is None or (cached.done() and cached.exception()):
            self._baselines[key] = self._mean_logprob(f"{question}Answer:", joke.punchline)
        # The whole group shares the baseline, so one episode's timeout must not cancel it.
        logprob, baseline = await asyncio.gather(reasoned, asyncio.shield(self._baselines[key]))
        return max(0.0, -math.expm1(min(0.0, baseline - logprob)))

    def _mean_logprob(self, context: str, punchline: str) -> asyncio.Future[float]:
        """Queue a request for the punchline's mean log-probability after `context`.

        The punchline is tokenized on its own, so that every context scores the same token ids.
        """
        tokenizer, limit = self._scorer.tokenizer, self._scorer.context
        context_ids = encode(tokenizer, context, literal=True, add_special_tokens=True)
        text = context_ids, encode(tokenizer, f" {punchline}", literal=True)
        if limit is not None and _length(text) >= limit:
            raise PromptTooLong(
                f"a joke and its reasoning have {_length(text):,} tokens, and the reward model's context is "
                f"{limit:,}. Lower env.max_tokens"
            )
        result: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._waiting.append((text, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._score_batches())
        return result

    async def _score_batches(self) -> None:
        """Score batches until no request waits. Requests that arrive during one batch form the next."""
        while batch := self._next_batch():
            try:
                means = [fmean(row) for row in await self._scorer.logprobs([text for text, _ in batch])]
                if not all(map(math.isfinite, means)):
                    raise FloatingPointError("the reward model's log-probabilities are not finite")
                for (_, result), mean in zip(batch, means, strict=True):
                    if not result.done():
                        result.set_result(mean)
            except Exception as error:  # the waiting episodes raise the error, and are counted as failed
                for _, result in batch:
                    if not result.done():
                        result.set_exception(error)

    def _next_batch(self) -> list[tuple[Text, asyncio.Future[float]]]:
        """Take the oldest request and those nearest to it in length, so that the batch has little padding."""
        waiting = [pair for pair in self._waiting if not pair[1].done()]
        lengths = [_length(text) for text, _ in waiting]
        taken: set[int] = set()
        longest = 0
        for index in sorted(range(len(waiting)), key=lambda index: abs(lengths[index] - lengths[0])):
            longest = max(longest, lengths[index])
            if taken and (len(taken) + 1) * longest > BATCH_TOKENS:
                break
            taken.add(index)
        self._waiting = [pair for index, pair in enumerate(waiting) if index not in taken]
        return [waiting[index] for index in taken]


def _length(text: Text) -> int:
    return len(text[0]) + len(text[1])
