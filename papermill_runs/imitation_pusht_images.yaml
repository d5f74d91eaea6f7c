# PushT from images and the agent's position, on all 206 human demonstrations.
#   robowb run imitation -f papermill_runs/imitation_pusht_images.yaml -p data pusht.zip
env: pusht
episodes: 206
inputs: both
state: ["state[:2]"]
relative: true
size: 48
state_noise: 0
draws: 3
steps: 30000
batch_size: 64
eval_every: 0
