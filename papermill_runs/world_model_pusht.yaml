# PushT from noisy replays of people's demonstrations, as in the paper, with a small model.
#   robowb run world_model -f papermill_runs/world_model_pusht.yaml -p data pusht.zip
env: pusht
validation: 0.1
replays: 3000
replay_noise: 0.2
size: 48
encoder: keypoints
encoder_layers: 2
embedding_width: 32
projector_width: 256
predictor_width: 96
predictor_layers: 3
head_width: 24
mlp_width: 192
sigreg_weight: 0.02
directions: 32
optimizer: muon
lr: 4e-3
batch_size: 128
shards: 1
steps: 12000
eval_every: 6000
candidates: 150
iterations: 12
elites: 15
