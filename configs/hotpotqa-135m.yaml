# MemAgent on HotpotQA, with documents of four paragraphs. Give your copy with --set env.data=FILE.
# docs/learning.md has the supervised start that comes first.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  type: memagent
  data: hotpot_dev_distractor_v1.json
  paragraphs: 4
  short_prompts: true
  memory_tokens: 192
  answer_tokens: 16
  answer_prefill: 'The answer is \boxed{'
  train_reward: f1

trainer:
  steps: 8
  groups_per_step: 2
  learning_rate: 5.0e-6
  keep_checkpoints: 1
