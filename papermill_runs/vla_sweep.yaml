# What must a policy be told about a body in order to drive one that it was not trained on?
# The 32 bodies look alike, and their motors are wired differently.
#   robowb sweep papermill_runs/vla_sweep.yaml
notebook: vla
parameters:
  architecture: tinyvla
  use_semantic_latent: false  # there is no instruction to read
  max_embodiments: 32
  steps: 1500
  shards: 1
  lr: 3e-3
  n_action_steps: 2
  eval_every: 0
  eval_episodes: 50
  eval_samples: 16
  eval_ages: []
  eval_controls: [other_body]
  datasets:
    - {collect: beacon, options: {body: wiring0, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 0}
    - {collect: beacon, options: {body: wiring1, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 1000}
    - {collect: beacon, options: {body: wiring2, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 2000}
    - {collect: beacon, options: {body: wiring3, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 3000}
    - {collect: beacon, options: {body: wiring4, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 4000}
    - {collect: beacon, options: {body: wiring5, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 5000}
    - {collect: beacon, options: {body: wiring6, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 6000}
    - {collect: beacon, options: {body: wiring7, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 7000}
    - {collect: beacon, options: {body: wiring8, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 8000}
    - {collect: beacon, options: {body: wiring9, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 9000}
    - {collect: beacon, options: {body: wiring10, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 10000}
    - {collect: beacon, options: {body: wiring11, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 11000}
    - {collect: beacon, options: {body: wiring12, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 12000}
    - {collect: beacon, options: {body: wiring13, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 13000}
    - {collect: beacon, options: {body: wiring14, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 14000}
    - {collect: beacon, options: {body: wiring15, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 15000}
    - {collect: beacon, options: {body: wiring16, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 16000}
    - {collect: beacon, options: {body: wiring17, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 17000}
    - {collect: beacon, options: {body: wiring18, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 18000}
    - {collect: beacon, options: {body: wiring19, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 19000}
    - {collect: beacon, options: {body: wiring20, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 20000}
    - {collect: beacon, options: {body: wiring21, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 21000}
    - {collect: beacon, options: {body: wiring22, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 22000}
    - {collect: beacon, options: {body: wiring23, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 23000}
    # The held-out bodies give demonstrations, and no gradient.
    - {collect: beacon, options: {body: wiring40, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 40000, weight: 0}
    - {collect: beacon, options: {body: wiring41, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 41000, weight: 0}
    - {collect: beacon, options: {body: wiring42, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 42000, weight: 0}
    - {collect: beacon, options: {body: wiring43, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 43000, weight: 0}
    - {collect: beacon, options: {body: wiring44, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 44000, weight: 0}
    - {collect: beacon, options: {body: wiring45, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 45000, weight: 0}
    - {collect: beacon, options: {body: wiring46, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 46000, weight: 0}
    - {collect: beacon, options: {body: wiring47, cameras: [wrist]}, episodes: 200, noise: 0.3, seed: 47000, weight: 0}
include:
  - {conditioning: none, demo_only: true, seed: [42, 43, 44]}  # told nothing
  - {conditioning: morph, seed: [42, 43, 44]}  # told the wiring, as numbers
  - {conditioning: none, demo_only: true, use_demo_conditioning: true, seed: [42, 43, 44]}
  # Eight demonstrations in place of three. These settings were chosen on wiring24 to wiring39.
  - {conditioning: none, demo_only: true, use_demo_conditioning: true, seed: [42, 43, 44],
     n_support: 8, demo_action_keys: 2, demo_tokens_per_example: 2}
metric: held_out_bodies_success
