model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: lookup.py, eval_tasks: 50}
trainer: {steps: 10, groups_per_step: 4, max_tasks_per_step: 12, learning_rate: 2.0e-5, eval_every: 5}
