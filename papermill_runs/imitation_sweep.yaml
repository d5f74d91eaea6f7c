# Does a head that samples imitate better than one that regresses?
#   robowb sweep papermill_runs/imitation_sweep.yaml
notebook: imitation
parameters:
  preset: cpu
  eval_every: 0
grid:
  head: [flow, diffusion, l1, mse]
  seed: [0, 1, 2]
metric: mean_max_reward
