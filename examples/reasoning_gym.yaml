# Two of reasoning-gym's tasks in one run. Needs `pip install 'distaff[reasoning-gym]'`.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  - type: reasoning_gym
    name: chain_sum
    task: {chain_sum: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}}
    system_prompt: ""
    direct: true
    partial_credit: false
    group_size: 16
    max_tokens: 8
    eval_tasks: 200
  - type: reasoning_gym
    name: needle_haystack
    task: {needle_haystack: {min_num_statements: 3, max_num_statements: 5}}
    system_prompt: ""
    direct: true
    partial_credit: false
    group_size: 16
    max_tokens: 8
    eval_tasks: 200

trainer:
  steps: 30
  groups_per_step: 8
  learning_rate: 2.0e-5
  eval_every: 15
  keep_checkpoints: 1
