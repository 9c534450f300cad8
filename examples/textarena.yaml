# Needs `pip install 'distaff[textarena]'`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  type: textarena
  task: TicTacToe-v0-train
  prefill: "["
  stop_at_move: true
  max_tokens: 4
