"""Decide whether a quantized model may ship, and write the files that ship with it.

The result is a folder with the evaluated model, its preprocessing recipe and a manifest, and
optionally the files for TensorRT, Horizon or Qualcomm's runtime.
Read `gate.py` first, then `bundle.py`.
"""
