# PushT within half an hour on 2 cores:
#   robowb run world_model -f papermill_runs/world_model_pusht.yaml
env: pusht
episodes: 1000
validation: 0.1
size: 48
embedding_width: 12
steps: 7500
eval_every: 2500
nproc: 2
