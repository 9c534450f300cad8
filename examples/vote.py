"""A reward without labels: agree with the group's majority. Train with `distaff run examples/vote.yaml`."""

import re
from collections import Counter

from envlib import BaseEnv, Episode, Policy, Split

Task = tuple[int, int]


class Vote(BaseEnv):
    """Training never sees the products. Evaluation grades against them, in two logged parts."""

    def tasks(self, split: Split) -> list[Task]:
        pairs = [(a, b) for a in range(2, 20) for b in range(2, 20)]
        return [pair for pair in pairs if (sum(pair) % 5 == 0) == (split == "eval")]

    async def rollout(self, task: Task, policy: Policy) -> Episode:
        completion = await policy.chat(f"What is {task[0]} times {task[1]}?", max_tokens=24)
        answer = ["", *re.findall(r"-?[0-9]+(?:\.[0-9]+)?", completion.text)][-1]
        if policy.training:
            return Episode(answer=answer)
        return Episode(parts={"correct": answer == str(task[0] * task[1]), "answered": 0.1 * bool(answer)})

    async def score_group(self, task: Task, episodes: list[Episode]) -> list[float]:
        votes = Counter(episode.answer for episode in episodes if episode.answer)
        most = max(votes.values(), default=None)
        return [float(votes[episode.answer or ""] == most) for episode in episodes]


if __name__ == "__main__":
    Vote.cli()
