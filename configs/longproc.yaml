# LongProc's path traversal, generated at a laptop's size. It needs no data file.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: longproc
  task: path_traversal
  path_steps: 1
  path_extra_links: 1
  answer_only: true
  max_tokens: 20
  eval_tasks: 50

inference:
  kv_cache_gib: 0.5

trainer:
  steps: 10
  groups_per_step: 4
  max_tasks_per_step: 16
  learning_rate: 2.0e-5
  micro_batch_tokens: 768
  eval_every: 5
  checkpoint_every: 5
  keep_checkpoints: 1
