# LongProc's path traversal on generated routes of three steps. It needs no data file.
# docs/learning.md has the supervised start that comes first.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: longproc
  task: path_traversal
  path_steps: 3
  path_extra_links: 2
  answer_only: true
  max_tokens: 48
  eval_tasks: 200

trainer:
  steps: 20
  groups_per_step: 4
  learning_rate: 1.0e-5
  lr_decay: linear
  eval_every: 10
  keep_checkpoints: 1
