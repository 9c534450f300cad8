model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
env: {type: distill.py, temperature: 1.0, max_tokens: 8, eval_tasks: 0}
trainer:
  steps: 24
  groups_per_step: 6
  learning_rate: 2.0e-5
  lr_decay: linear
  checkpoint_every: 8
  keep_checkpoints: 3
