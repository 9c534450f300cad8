# Punchline VR-CLI at a laptop's size. It downloads Reddit's jokes, unless you --set env.data=FILE.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: punchline
  reward_model: HuggingFaceTB/SmolLM2-135M
  coach: true
  max_tokens: 32
  eval_tasks: 32

inference:
  kv_cache_gib: 0.5

trainer:
  steps: 10
  groups_per_step: 4
  learning_rate: 2.0e-5
  micro_batch_tokens: 768
  eval_every: 5
  checkpoint_every: 5
  keep_checkpoints: 1
