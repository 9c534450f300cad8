"""A task that a tiny model with random weights can learn: reply with capital letters."""

from typing import Literal

from pydantic import SecretStr

from envlib import BaseEnv, BaseEnvConfig, Episode


class ToyConfig(BaseEnvConfig):
    max_tokens: int = 6
    eval_tasks: int = 8
    fault: Literal["none", "flat", "crash", "some_long"] = "none"
    judge_key: SecretStr | None = None


class Toy(BaseEnv):
    env_config_cls = ToyConfig

    def tasks(self, split):
        return range(100) if split == "train" else range(100, 120)

    async def rollout(self, task, policy):
        fault = self.config.fault if policy.training else "none"
        reply = await policy.chat("long " * 3000 if fault == "some_long" and task % 2 else f"task {task}")
        if fault == "crash":
            raise KeyError("the grader is broken")
        capitals = sum("A" <= character <= "Z" for character in reply.text)
        return Episode(reward=0.0 if fault == "flat" else capitals / self.config.max_tokens)


if __name__ == "__main__":
    Toy.cli()
