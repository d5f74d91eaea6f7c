# A small tinyvla on PushT, from images and the agent's position, with the 206 human demonstrations.
#   robowb run vla -f papermill_runs/vla_pusht.yaml
architecture: tinyvla
use_semantic_latent: false  # there is no instruction to read
datasets:
  - {root: pusht.zip, name: pusht, state: ["state[:2]"], simulator: pusht}
image_size: 48
chunk_size: 16
n_action_steps: 6
steps: 10000
shards: 1
eval_every: 0
eval_episodes: 200
eval_ages: []
