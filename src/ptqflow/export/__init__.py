"""Decide whether a quantized model may ship, and write the files that ship with it.

In go an evaluated model and its figures. Out comes a folder with the model, its preprocessing
recipe and a manifest, and optionally the files for TensorRT, Horizon or Qualcomm's runtime.
Read `gate.py` first, then `bundle.py`.
"""
