"""Self-play at Nim, evaluated against a random opponent. Train with `distaff run examples/nim.yaml`."""

import random

from envlib import BaseEnv, Episode, Policy, Split

RULES = "We take 1 or 2 stones in turn, and the last stone wins."
Task = tuple[int, int]
"""The number of stones, and the seed of the random opponent."""


class Nim(BaseEnv):
    """Two players take one or two stones in turn. Whoever takes the last stone wins."""

    def tasks(self, split: Split) -> list[Task]:
        seeds = range(30) if split == "eval" else range(30, 70)
        return [(stones, seed) for seed in seeds for stones in range(2, 9)]

    async def rollout(self, task: Task, policy: Policy) -> Episode:
        stones, opponent = task[0], random.Random(task[1])
        mover, other = "first", "second"
        while stones:
            if mover == "second" and not policy.training:
                taken = min(stones, opponent.choice([1, 2]))
            else:
                prompt, prefill = (
                    f"{RULES} There are {stones} stones. Your move.",
                    f"Of the {stones} stones, I take ",
                )
                move = await policy.agent(mover).chat(prompt, prefill=prefill, max_tokens=1)
                if move.text not in ("1", "2"):
                    break  # an illegal move loses
                taken = min(stones, int(move.text))
            stones, mover, other = stones - taken, other, mover
        rewards = {mover: 0.0, other: 1.0}
        return Episode(rewards=rewards) if policy.training else Episode(reward=rewards["first"])


if __name__ == "__main__":
    Nim.cli()
