model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
env: {type: distill.py, temperature: 1.0, group_size: 4, max_tokens: 24, eval_tasks: 0}
trainer:
  steps: 40
  groups_per_step: 8
  learning_rate: 3.0e-5
  lr_decay: linear
  checkpoint_every: 10
  keep_checkpoints: 4
