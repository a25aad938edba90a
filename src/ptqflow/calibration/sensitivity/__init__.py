"""Measure how much of each tensor's rounding error reaches the model's outputs.

Read `measure.py` first. `backward.py` and `rules.py` compute the gradients that it needs.
"""
