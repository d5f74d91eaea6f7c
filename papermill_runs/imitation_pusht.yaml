# Diffusion Policy's PushT benchmark from states: 90 of the 206 human demonstrations.
#   robowb run imitation -f papermill_runs/imitation_pusht.yaml -p data pusht.zip
env: pusht
episodes: 90
inputs: state
angles: [4]
relative: true
steps: 16000
eval_every: 0
