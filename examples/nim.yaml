model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {type: nim.py}
trainer: {steps: 20, groups_per_step: 4, learning_rate: 2.0e-5, eval_every: 5}
