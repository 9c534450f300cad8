# Punchline VR-CLI with Atropos's defaults, for a GPU. It has never been run.
model: Qwen/Qwen3-1.7B

env:
  type: punchline
  reward_model: Qwen/Qwen3-1.7B-Base
  group_size: 8
  max_tokens: 3000
  eval_tasks: 64

trainer:
  steps: 1000
  groups_per_step: 12
  eval_every: 100
  checkpoint_every: 100
