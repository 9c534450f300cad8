# MemAgent on generated needles. It needs no data file, and learns in minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: memagent
  group_size: 8
  temperature: 0.7
  eval_tasks: 100

trainer:
  algorithm: grpo
  steps: 16
  groups_per_step: 4
  max_tasks_per_step: 16
  learning_rate: 2.0e-5
  micro_batch_tokens: 1024
  eval_every: 4
  checkpoint_every: 8
  keep_checkpoints: 1
