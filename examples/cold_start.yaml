model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: cold_start.py, eval_tasks: 60}
trainer: {steps: 12, groups_per_step: 4, learning_rate: 4.0e-5, eval_every: 3}
