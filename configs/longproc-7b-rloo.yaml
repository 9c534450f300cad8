# LongProc's HTML to TSV with RLOO, meant for one 48 GB card. It does not fit one yet: see docs/longproc.md.
# Give your copy of LongProc's data folder with --set env.data=FOLDER.
model: Qwen/Qwen2.5-7B-Instruct

env:
  type: longproc
  data: LongProc/data
  task: html_to_tsv_2k
  group_size: 4
  temperature: 0.7
  max_tokens: 2600
  format_bonus: 0.2
  eval_tasks: 16

trainer:
  algorithm: rloo
  steps: 200
  groups_per_step: 2
  learning_rate: 5.0e-6
  eval_every: 100
  checkpoint_every: 50
