# MemAgent on HotpotQA from demonstrations, for `distaff sft` and `distaff eval`. docs/learning.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: memagent
  data: hotpot_train.json
  eval_data: hotpot_dev_distractor_v1.json
  eval_tasks: 200
  paragraphs: 4
  short_prompts: true
  memory_tokens: 256
  answer_tokens: 16
  answer_prefill: 'The answer is \boxed{'

trainer:
  loss: trainer.algorithms.losses:sft_first_token
  steps: 139
  groups_per_step: 12
  learning_rate: 1.0e-4
  warmup_steps: 4
  lr_decay: linear
  keep_checkpoints: 1
