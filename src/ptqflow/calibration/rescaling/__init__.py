"""Choose rescales: exact rewrites that move range from activations into weights.

SmoothQuant and cross-layer equalization both divide a tensor's channels by factors s, and multiply
the weights that read them by s. They differ in where the division goes, and in the formula for s.
Read `choose.py` first. The rewrites themselves are in `ptqflow.transforms`.
"""
