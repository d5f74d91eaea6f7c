# Is SIGReg what keeps the embedding from collapsing, and how much does planning mind its weight?
#   robowb sweep papermill_runs/world_model_sweep.yaml
notebook: world_model
parameters:
  preset: cpu
grid:
  sigreg_weight: [0.09, 0, 0.009, 0.9]
  seed: [3072, 3073, 3074]
metric: success_far
