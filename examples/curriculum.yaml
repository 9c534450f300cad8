# Needs `pip install 'distaff[reasoning-gym]'`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  type: reasoning_gym
  task: {chain_sum: 3, leg_counting: 1}
  curriculum: true
  max_level: 2
  direct: true
  max_tokens: 8
