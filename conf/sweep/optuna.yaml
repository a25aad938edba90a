# @package _global_
# Let Optuna look for the best score on the tuning data. It needs the extra `optuna`.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 16
    n_jobs: 1
    sampler:
      seed: 0
      n_startup_trials: 6
    params:
      quantize.method: choice(minmax,percentile,entropy,mse)
      quantize.weight_symmetric: choice(true,false)
      calibrate.equalize: choice(auto,weights,none)
