# How old may the slow path's tokens be, and does training with old ones help?
# Only the slow path sees the beacon, which moves twice in an episode.
#   robowb sweep papermill_runs/vla_staleness_sweep.yaml
notebook: vla
parameters:
  architecture: tinyvla
  use_spatial_tokens: false  # the fast path has the state, and no picture
  staleness_start_step: 0
  steps: 1000
  batch_size: 32
  shards: 1
  lr: 3e-3
  eval_every: 0
  eval_ages: [0.5, 1, 1.5, 2]
  eval_controls: [shuffled_slow]
  datasets:
    # An expert that sees the beacon two seconds late needs up to about eight of the nine seconds.
    - {collect: beacon, options: {goals: 3, max_steps: 90}, name: beacon, episodes: 1500, noise: 0.3}
grid:
  staleness_prob: [0, 0.5]
  seed: [42, 43, 44]
metric: age2000ms_beacon_success
