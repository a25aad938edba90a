# @package _global_
# Compare static, dynamic and weight-only quantization, and the automatic mix.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.mode: auto,static,dynamic,weights
