# What must a policy be told about a body in order to reach with one that it was not trained on?
#   robowb sweep papermill_runs/vla_sweep.yaml
notebook: vla
parameters:
  preset: cpu
  steps: 2500
  eval_every: 0
  datasets:
    - {collect: tabletop, options: {body: gripper, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 0}
    - {collect: tabletop, options: {body: arm2, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 100000}
    - {collect: tabletop, options: {body: arm2_long, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 200000}
    - {collect: tabletop, options: {body: arm3, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 300000}
    - {collect: tabletop, options: {body: arm4, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 400000}
    # These episodes give the new body its scales, and no gradient.
    - {collect: tabletop, options: {body: arm3_long, tasks: [reach]}, episodes: 100, noise: 0.3, seed: 500000, weight: 0}
grid:
  conditioning: [none, id, morph]
  seed: [42, 43, 44]
metric: arm3_long_reach_success
