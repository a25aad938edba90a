# @package _global_
# What more time buys.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.effort: fast,standard,best
