"""The baseline of the punchline task: the best of a few reasonings that are the same for every joke."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from environments.punchline_tasks.posts import Joke
from environments.punchline_tasks.reward import Judge
from envlib import PromptTooLong

log = logging.getLogger("distaff")

Rewards = dict[tuple[str, str], float]
"""The rewards of one reasoning, by each joke's question and punchline."""


class FixedReasoning:
    """Chooses the reasoning with the highest mean reward on `jokes`, when a reward is first asked for.

    The choice is made on the jokes that are evaluated, so any luck in it favours the baseline.
    """

    def __init__(self, judge: Judge, reasonings: Sequence[str], jokes: Sequence[Joke]) -> None:
        self._judge, self._reasonings, self._jokes = judge, reasonings, jokes
        self._choice: asyncio.Task[tuple[str, Rewards]] | None = None

    async def reward(self, joke: Joke) -> float:
        """Return the reward of the best fixed reasoning on one joke."""
        if self._choice is None or (self._choice.done() and self._choice.exception()):
            self._choice = asyncio.create_task(self._choose(self._jokes or [joke]))
        # Every episode waits for the same choice, so one episode's timeout must not cancel it.
        best, rewards = await asyncio.shield(self._choice)
        key = joke.question, joke.punchline
        return rewards[key] if key in rewards else await self._judge.reward(joke, best)

    async def _choose(self, jokes: Sequence[Joke]) -> tuple[str, Rewards]:
        rewards: dict[str, Rewards] = {text: {} for text in self._reasonings}

        async def score(text: str, joke: Joke) -> None:
            with suppress(PromptTooLong):  # this joke's own episode raises the error, and the others go on
                rewards[text][joke.question, joke.punchline] = await self._judge.reward(joke, text)

        await asyncio.gather(*(score(text, joke) for text in rewards for joke in jokes))
        means = {text: fmean(own.values() or [0]) for text, own in rewards.items()}
        for text, mean in means.items():
            log.info("the fixed reasoning %r has a mean reward of %.3f", text, mean)
        best = max(means, key=means.__getitem__)
        return best, rewards[best]
