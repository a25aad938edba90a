# @package _global_
# How ranges are chosen, with one weight scale for each channel or for each tensor.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.method: minmax,average,percentile,entropy,mse
      quantize.per_channel: true,false
