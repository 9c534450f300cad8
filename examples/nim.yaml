model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: nim.py, temperature: 1.3, eval_tasks: 210}
trainer: {steps: 20, groups_per_step: 7, learning_rate: 1.0e-5, eval_every: 5}
