model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: maths.py, eval_tasks: 50}
trainer:
  loss: algorithm.py:reinforce
  advantage: algorithm.py:above_median
  steps: 10
  groups_per_step: 4
  learning_rate: 2.0e-5
