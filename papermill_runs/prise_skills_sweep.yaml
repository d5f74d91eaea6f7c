# Do skill tokens beat cloning, single codes, and single codes that are held as long as a token?
# Each seed has its own pre-training, and its own five demonstrations of the paper's five tasks.
#   robowb sweep papermill_runs/prise_skills_sweep.yaml
notebook: prise
parameters:
  preset: humanlike
  clips: 0
  videos: 0
include:
  - {seed: 0, demo_seed: 0}
  - {seed: 1, demo_seed: 1}
  - {seed: 2, demo_seed: 2}
  - {seed: 3, demo_seed: 3}
  - {seed: 4, demo_seed: 4}
metric: lead_over_bc
