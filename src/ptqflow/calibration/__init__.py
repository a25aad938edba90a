"""Calibration: a normalized float model and samples go in, and a `Calibration` comes out.

It holds the model after its free rescales (`rescaling/`), each activation's statistics, and each
tensor's sensitivity (`sensitivity/`). None of that depends on a target. Read `collect.py` first.
"""
