# Do phase codes know the true stage, and do task codes part tasks that move alike?
# A human-like demonstrator pushes an object to a pad, and the task is the pad's colour.
#   robowb sweep papermill_runs/cte_stages_sweep.yaml
notebook: cte
parameters:
  demonstrator: humanlike
  env_options: {body: arm2, tasks: [push]}
  camera: wrist
  task_words: -2
  steps: 1000
  shards: 1
  lr: 2e-3
  eval_every: 0
grid:
  phase_weight: [0.1, 0]
  seed: [42, 43, 44]
include:
  - {task_weight: 2, seed: [42, 43, 44]}
metric: -stage_error
