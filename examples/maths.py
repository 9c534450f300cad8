"""A single-turn environment: add two numbers. Train with `distaff run examples/maths.yaml`."""

import random
import re

from envlib import BaseEnv, Episode, Policy, Split

Task = tuple[int, int]


class Maths(BaseEnv):
    """Rewards a completion whose last number is the sum."""

    def tasks(self, split: Split) -> list[Task]:
        pairs = [(small, large) for large in range(40) for small in range(large)]
        random.Random(0).shuffle(pairs)
        return pairs[:100] if split == "eval" else pairs[100:]

    async def rollout(self, task: Task, policy: Policy) -> Episode:
        completion = await policy.chat(f"What is {task[0]} + {task[1]}?", max_tokens=24)
        numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", completion.text)
        return Episode(reward=float(numbers[-1:] == [str(sum(task))]), metrics={"answered": bool(numbers)})


if __name__ == "__main__":
    Maths.cli()
