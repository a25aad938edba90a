# @package _global_
# Compare the effort levels, which trade quantization time for accuracy.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.effort: fast,standard,best
