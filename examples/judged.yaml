model: HuggingFaceTB/SmolLM2-135M-Instruct
max_staleness: 1
env:
  type: judged.py
  max_tokens: 48
  shaping: {length_penalty: 0.002, mask_truncated: true}
trainer:
  steps: 10
  groups_per_step: 2
  learning_rate: 1.0e-5
  importance_sampling: token_mask
  importance_low: 0.5
  eval_every: 4
  eval_staleness: 2
