"""The toy task, written for Atropos. It runs on atroposlib, and on envlib with its imports changed."""

import os

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig, EvalHandlingEnum, ScoredDataGroup
from atroposlib.type_definitions import Item
from atroposlib.utils.tokenize_for_trainer import tokenize_for_trainer


class CapitalsConfig(BaseEnvConfig):
    managed: bool = False


class Capitals(BaseEnv):
    name = "capitals"
    env_config_cls = CapitalsConfig

    def __init__(self, config, server_configs, slurm=True, testing=False):
        super().__init__(config, server_configs, slurm, testing)
        self.eval_metrics, self.shares = [], []

    @classmethod
    def config_init(cls):
        config = CapitalsConfig(
            tokenizer_name=os.environ["TOY_MODEL"],
            group_size=8,
            use_wandb=False,
            wandb_name="capital letters",
            max_token_length=6,
            eval_handling=EvalHandlingEnum.LIMIT_TRAIN,
        )
        return config, [
            APIServerConfig(model_name=os.environ["TOY_MODEL"], api_key="x", num_requests_for_eval=8)
        ]

    async def setup(self):
        self.iter = 0

    def save_checkpoint(self, step, data=None):
        super().save_checkpoint(step, {"iter": self.iter})

    async def get_next_item(self) -> Item:
        self.iter += 1
        return ({"role": "user", "content": f"task {self.iter}"},)

    async def collect_trajectories(self, item):
        asked = {
            "messages": list(item),
            "n": self.config.group_size,
            "max_tokens": self.config.max_token_length,
        }
        group = ScoredDataGroup()
        if self.config.managed:
            async with self.server.managed_server(tokenizer=self.tokenizer) as managed:
                reply = await managed.chat_completion(**asked, temperature=1.0)
                nodes = managed.get_state()["nodes"]
            rows = [{"tokens": node.tokens, "masks": node.masked_tokens} for node in nodes]
            group["inference_logprobs"] = [node.logprobs for node in nodes]
        else:
            reply = await self.server.chat_completion(**asked)
            chats = [[*item, {"role": "assistant", "content": one.message.content}] for one in reply.choices]
            rows = [tokenize_for_trainer(self.tokenizer, chat) for chat in chats]
        group["tokens"], group["masks"] = [row["tokens"] for row in rows], [row["masks"] for row in rows]
        group["scores"] = [self.score(one.message.content) for one in reply.choices]
        group["messages"] = [[{"role": "assistant", "content": one.finish_reason}] for one in reply.choices]
        self.shares += group["scores"]
        return group, []

    def score(self, text):
        return sum("A" <= character <= "Z" for character in text) / self.config.max_token_length

    async def evaluate(self, *args, **kwargs):
        chat = [{"role": "user", "content": "task 0"}]
        reply = await self.server.chat_completion(messages=chat, max_tokens=6, temperature=0.0, split="eval")
        self.eval_metrics.append(("eval/reward", self.score(reply.choices[0].message.content)))
        await self.evaluate_log(dict(self.eval_metrics), samples=[{"text": reply.choices[0].message.content}])

    async def wandb_log(self, wandb_metrics=None):
        wandb_metrics = (wandb_metrics or {}) | dict(self.eval_metrics)
        if self.shares:
            wandb_metrics["train/share"] = sum(self.shares) / len(self.shares)
        self.eval_metrics, self.shares = [], []
        await super().wandb_log(wandb_metrics)


if __name__ == "__main__":
    Capitals.cli()
