model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: vote.py, eval_tasks: 30, eval_samples: 4, eval_temperature: 0.7}
trainer: {steps: 10, groups_per_step: 4, learning_rate: 2.0e-5, eval_every: 5}
