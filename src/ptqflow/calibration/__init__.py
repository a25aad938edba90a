"""Calibration: a normalized float model and samples go in, and a `Calibration` comes out.

A `Calibration` holds the model after equalization and smoothing (`rescaling/`), each activation's
statistics, and each tensor's sensitivity (`sensitivity/`), for any target. Read `collect.py` first.
"""
