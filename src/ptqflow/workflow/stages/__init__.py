"""The stages: configure, preprocess, calibrate, quantize, evaluate and export.

Each takes settings and earlier stages' folders, and fills a folder of its own. Read `steps.py`
for the work that they do, and `stage.py` for how a script runs under DVC or by hand.
"""
