"""A toy whose groups have turn rewards, players or reward parts, by `env.credit`."""

from typing import Literal

from envlib import BaseEnv, BaseEnvConfig, Episode


class CreditConfig(BaseEnvConfig):
    credit: Literal["turns", "players", "parts"]
    max_tokens: int = 6
    group_size: int = 4
    eval_tasks: int = 2


class Credit(BaseEnv):
    env_config_cls = CreditConfig

    def tasks(self, split):
        return range(100) if split == "train" else range(100, 120)

    async def rollout(self, task, policy):
        credit, scores = self.config.credit, {}
        for name in ("first", "second"):
            reply = await (policy.agent(name) if credit == "players" else policy).chat(f"{name} {task}")
            scores[name] = sum(reply.token_ids) % 16 / 16
        if credit == "turns":
            return Episode(reward=0, turn_rewards=list(scores.values()))
        return Episode(rewards=scores) if credit == "players" else Episode(parts=scores)
