# @package _global_
# Integer arithmetic on fixed or measured grids, against integer weights alone.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.mode: auto,static,dynamic,weights
