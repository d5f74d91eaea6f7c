# A small ACT or Diffusion Policy on the PushT benchmark from states, with imitation's 90 demonstrations.
#   robowb run lerobot -f papermill_runs/lerobot_pusht.yaml -p data pusht.zip -p policy diffusion
preset: cpu
env: pusht
episodes: 90
inputs: state
state: ["state[:2]"]
environment_state: ["state[2:]"]
