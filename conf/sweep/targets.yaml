# @package _global_
# What each kind of hardware costs in accuracy.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      target: x86,x86-vnni,tensorrt,npu
