# MemAgent on generated needles. It needs no data file, and learns in minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: memagent
  group_size: 8
  temperature: 0.7
  eval_tasks: 100

inference:
  kv_cache_gib: 0.5

trainer:
  algorithm: grpo
  steps: 12
  groups_per_step: 4
  max_tasks_per_step: 12
  learning_rate: 4.0e-5
  micro_batch_tokens: 768
  eval_every: 6
  checkpoint_every: 6
  keep_checkpoints: 1
