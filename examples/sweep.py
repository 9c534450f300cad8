"""A sweep over learning rates, for a class that the script defines: `python examples/sweep.py [MODEL]`."""

import sys

import distaff
from envlib import BaseEnv, Episode, Policy, Split


class Shout(BaseEnv):
    """The reward is the number of capital letters."""

    def tasks(self, split: Split) -> range:
        return range(8) if split == "eval" else range(8, 100)

    async def rollout(self, task: int, policy: Policy) -> Episode:
        completion = await policy.chat(f"Shout something about the number {task}.", max_tokens=8)
        return Episode(reward=sum(map(str.isupper, completion.text)))


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
for rate in (1e-5, 4e-5):
    trainer = {"steps": 3, "groups_per_step": 2, "learning_rate": rate}
    result = distaff.run({"model": model, "trainer": trainer}, env=Shout)
    print(f"learning rate {rate}: reward {result.metrics[-1]['eval/shout/reward']:.2f}, in {result.run_dir}")
