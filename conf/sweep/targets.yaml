# @package _global_
# Compare the accuracy on several hardware targets.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      target: x86,x86-vnni,tensorrt,npu
