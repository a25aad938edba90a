# @package _global_
# Compare the calibration methods, with per-channel and per-tensor weight scales.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quantize.method: minmax,average,percentile,entropy,mse
      quantize.per_channel: true,false
