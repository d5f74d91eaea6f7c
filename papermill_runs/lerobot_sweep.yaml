# Does Diffusion Policy imitate better than ACT?
#   robowb sweep papermill_runs/lerobot_sweep.yaml
notebook: lerobot
parameters:
  preset: cpu
grid:
  policy: [act, diffusion]
  seed: [0, 1, 2]
metric: mean_max_reward
