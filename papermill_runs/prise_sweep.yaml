# With how few demonstrations of a new task do skill tokens beat cloning from scratch?
# Each run trains both on the same demonstrations, and lead_over_bc is the gap in success.
#   robowb sweep papermill_runs/prise_sweep.yaml
notebook: prise
parameters:
  preset: cpu
grid:
  demos: [5, 2, 1]
  seed: [0, 1, 2]
metric: lead_over_bc
