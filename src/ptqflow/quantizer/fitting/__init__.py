"""From a precision assignment to scales, zero points and quantized weights.

A model, its statistics and an `Assignment` go in. A `Plan` comes out, with weights rounded to
nearest, which refinement then improves. Read `fit.py` first.
"""
