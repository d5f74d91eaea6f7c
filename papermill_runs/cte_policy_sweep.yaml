# Does a policy do better if it also gets the phase code? First run cte_pusht_sweep.yaml, as it says.
#   robowb sweep papermill_runs/cte_policy_sweep.yaml
notebook: cte_policy.py
parameters:
  data: people_pusht
  cte: cte_pusht/phase_weight=0.1,seed=42
  angles: [4]
  relative: [0, 1]
  execute: 4
  steps: 4000
  eval_every: 0
  eval_episodes: 100
grid:
  codes: [none, untrained, trained]
  seed: [42, 43, 44]
metric: mean_max_reward
