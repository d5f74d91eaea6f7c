# Which loss terms does the encoder need in order to predict what its controls will do?
# The first group has them all, and each of the others lacks one.
#   robowb sweep papermill_runs/cte_sweep.yaml
notebook: cte
parameters:
  preset: cpu
grid:
  seed: [42, 43, 44]
include:
  - {effect_weight: 0, seed: [42, 43, 44]}
  - {vision_weight: 0, seed: [42, 43, 44]}
  - {task_weight: 0, seed: [42, 43, 44]}
  - {phase_weight: 0, seed: [42, 43, 44]}
metric: effect_top1
