"""Rewrites of a float model that leave its results unchanged.

Start with `normalize.py`, which runs the passes that bring any exported model into the one form
that the rest of ptqflow expects. `rescale.py` then applies the equalization and smoothing that
calibration chose. `released.py` repeats both steps to rebuild the float model of a stored plan.
"""
