"""Refinement: a plan with weights rounded to nearest goes in, and one with better weights comes out.

Each layer's quantized weights and bias are fitted to the float model's outputs on the samples.
`sequence.py` walks the layers, and `solve.py` fits one. Read those two first.
"""
