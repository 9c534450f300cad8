"""A task whose answer format the model never finds by chance, so RL needs a supervised start.

    distaff sft examples/cold_start.yaml --data examples/cold_start.jsonl --set trainer.steps=8
    distaff run examples/cold_start.yaml --from runs/cold_start-sft

The rows of `cold_start.jsonl` teach only the format: a third of them answer with each of the three words.
"""

import itertools
import random

from envlib import BaseEnv, Episode, Policy, Split

WORDS = {
    "train": "apple tiger piano river candle rocket garden pencil window basket mirror engine",
    "eval": "lemon horse violin forest bottle ladder",
}
PROMPT = "Which of these is the second word: {}? Put it between answer tags, and write nothing else."


class ColdStart(BaseEnv):
    """Name the second of three words. The held-out tasks have words that training never uses."""

    def tasks(self, split: Split) -> list[tuple[str, ...]]:
        triples = list(itertools.permutations(WORDS[split].split(), 3))
        return random.Random(0).sample(triples, len(triples))

    async def rollout(self, task: tuple[str, ...], policy: Policy) -> Episode:
        completion = await policy.chat(PROMPT.format(", ".join(task)), max_tokens=12)
        return Episode(reward=float(completion.text.strip() == f"<answer>{task[1]}</answer>"))


if __name__ == "__main__":
    ColdStart.cli()
