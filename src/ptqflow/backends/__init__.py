"""The targets that a model can be quantized for, and how a plan is written for each.

A float model and a `Plan` go in, and the quantized ONNX model comes out (`writer/write.py`).
Read `target.py` first: it describes a target as data. `backend.py` has the few methods that need
code, and `targets/` has one file for each family of targets.
"""
