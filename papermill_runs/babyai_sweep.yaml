# Does subtracting the apical activity that the soma predicts leave a usable teaching signal?
# raw_shared is the baseline that sdil must beat, and clean_kp and bp are its ceilings.
#   robowb sweep papermill_runs/babyai_sweep.yaml
notebook: babyai
parameters:
  preset: cpu
grid:
  condition: [raw_shared, sdil, clean_kp, bp]
  seed: [4101, 4102, 4103, 4104, 4105]
metric: rollout_success
