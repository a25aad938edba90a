# How Hydra puts the settings together. The settings themselves are in params.yaml.
defaults:
  - params
  - optional recipe: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
