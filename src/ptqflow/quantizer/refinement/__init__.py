"""Refinement: a plan whose weights are rounded to nearest goes in, and a better one comes out.

Each layer's quantized weights and bias are fitted to the float model's outputs on the samples.
`sequence.py` walks the layers, and `solve.py` fits one. Read those two first.
"""
