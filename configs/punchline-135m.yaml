# Punchline VR-CLI at a laptop's size. It downloads Reddit's jokes, unless you --set env.data=FILE.
# docs/learning.md has the supervised start that comes first.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: punchline
  reward_model: HuggingFaceTB/SmolLM2-135M
  max_tokens: 28
  temperature: 1.0
  # A gain of a few hundredths shows only over many held-out jokes. These keys keep enough of them, even
  # from a small file.
  min_score: 0
  held_out: 0.4
  eval_tasks: 250

trainer:
  steps: 20
  groups_per_step: 8
  learning_rate: 1.0e-5
  eval_every: 20
  keep_checkpoints: 1
