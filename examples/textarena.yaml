# Nim against random moves. Needs `pip install 'distaff[textarena]'`.
# docs/learning.md has the supervised start that comes first.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: textarena
  task: Nim-v0-train
  options: {piles: [2, 3]}
  opponent: random
  prefill: "["
  stop_at_move: true
  max_tokens: 4
  temperature: 1.0
  eval_tasks: 200

trainer:
  steps: 16
  groups_per_step: 8
  learning_rate: 1.0e-5
  eval_every: 8
  keep_checkpoints: 1
