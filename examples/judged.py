"""Replies that another model judges. Serve it on port 9002, and run `distaff run examples/judged.yaml`."""

from envlib import BaseEnv, BaseEnvConfig, Episode, Judge, Policy, Split

QUESTION = "Is this reply polite? End with a line that says yes or no.\n\n{}"


class JudgedConfig(BaseEnvConfig):
    judge_url: str = "http://127.0.0.1:9002/v1"
    judge_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Judged(BaseEnv):
    """A verdict that fails or cannot be read makes its episode an error."""

    env_config_cls = JudgedConfig
    config: JudgedConfig

    async def setup(self) -> None:
        self.judge = Judge(self.config.judge_url, self.config.judge_model, max_tokens=256)

    def tasks(self, split: Split) -> list[str]:
        things = ["parcel", "train"] if split == "eval" else ["soup", "taxi", "refund", "repair", "invoice"]
        return [f"My {thing} is late, and it is your fault!" for thing in things]

    async def rollout(self, task: str, policy: Policy) -> Episode:
        reply = await policy.chat(task)
        return Episode(reward=await self.judge.verdict(QUESTION.format(reply.text), {"yes": 1.0, "no": 0.0}))


if __name__ == "__main__":
    Judged.cli()
