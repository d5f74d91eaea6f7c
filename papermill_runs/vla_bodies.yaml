# Reaching with five bodies, and a sixth that is held out, in about five minutes on one core:
#   robowb run vla -f papermill_runs/vla_bodies.yaml
# Compare with -p conditioning morph, -p use_demo_conditioning true, or -p staleness_start_step 0.
steps: 2500
eval_every: 0
datasets:
  - {collect: tabletop, options: {body: gripper, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 0}
  - {collect: tabletop, options: {body: arm2, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 100000}
  - {collect: tabletop, options: {body: arm2_long, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 200000}
  - {collect: tabletop, options: {body: arm3, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 300000}
  - {collect: tabletop, options: {body: arm4, tasks: [reach]}, episodes: 1000, noise: 0.3, seed: 400000}
  # These episodes give the new body its scales and its demonstrations, and no gradient.
  - {collect: tabletop, options: {body: arm3_long, tasks: [reach]}, episodes: 100, noise: 0.3, seed: 500000, weight: 0}
