# Punchline VR-CLI from demonstrations, for `distaff sft` and `distaff eval`. docs/learning.md has the commands.
# It downloads Reddit's jokes, unless you --set env.data=FILE.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: punchline
  reward_model: HuggingFaceTB/SmolLM2-135M
  max_tokens: 96
  # A gain of a few hundredths shows only over many held-out jokes. These keys keep enough of them, even
  # from a small file.
  min_score: 0
  held_out: 0.4
  eval_tasks: 250

trainer:
  steps: 12
  groups_per_step: 8
  learning_rate: 1.0e-4
  keep_checkpoints: 1
