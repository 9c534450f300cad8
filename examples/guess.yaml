model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: guess.py, temperature: 1.0, skip_epochs: 2}
trainer: {steps: 10, groups_per_step: 3, learning_rate: 1.0e-5, eval_every: 2, best_metric: reward}
