"""Prompts for on-policy distillation. Train with `distaff run examples/distill.yaml`."""

from envlib import BaseEnv, Episode, Policy, Split

WORDS = {
    "train": "apple tiger piano river candle rocket garden pencil window basket mirror engine rabbit spoon "
    "cloud whale hammer tulip bridge spider carpet goat island wallet",
    "eval": "lemon horse violin forest bottle ladder eagle button mouse castle oak kettle",
}
REQUESTS = (
    "Write the word {} in capital letters.",
    "Answer in one word: is a {} alive or not?",
    "Fix the grammar: the {} are here.",
)


class Distill(BaseEnv):
    """Instructions that the teacher follows better. It gives all of the signal, so every reward is 0."""

    def tasks(self, split: Split) -> list[str]:
        return [request.format(word) for word in WORDS[split].split() for request in REQUESTS]

    async def rollout(self, task: str, policy: Policy) -> Episode:
        await policy.chat(task)
        return Episode(reward=0.0)


if __name__ == "__main__":
    Distill.cli()
