# On people's demonstrations of PushT, do phase codes know how much of its outline the block covers?
#   robowb data collect pusht --episodes 206 --replay pusht.zip --out people_pusht
#   robowb sweep papermill_runs/cte_pusht_sweep.yaml --out cte_pusht
notebook: cte
parameters:
  data: people_pusht
  validation: 0.2
  steps: 300
  shards: 1
  lr: 2e-3
  eval_every: 0
grid:
  phase_weight: [0.1, 0]
  seed: [42, 43, 44]
metric: -stage_error
