"""Prompts for on-policy distillation. Train with `distaff run examples/distill.yaml`."""

from envlib import BaseEnv, Episode, Policy, Split

TOPICS = {
    "train": "volcanoes, chess, bread, the moon, bicycles, whales, jazz, rivers, coffee, bees, glass, maps, "
    "deserts, trains, sleep, salt, owls, libraries, snow, clocks, rice, bridges, wool, comets",
    "eval": "tides, honey, pianos, forests, camels, paper, lighthouses, tea",
}
REQUESTS = (
    "Tell me one fact about {}.",
    "Explain {} to a child.",
    "Why do people care about {}?",
    "Write a short poem about {}.",
)


class Distill(BaseEnv):
    """The teacher gives all of the signal, so every reward is 0."""

    def tasks(self, split: Split) -> list[str]:
        return [request.format(topic) for topic in TOPICS[split].split(", ") for request in REQUESTS]

    async def rollout(self, task: str, policy: Policy) -> Episode:
        await policy.chat(task)
        return Episode(reward=0.0)


if __name__ == "__main__":
    Distill.cli()
