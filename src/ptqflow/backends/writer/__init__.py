"""Write a plan into a graph. Nothing is decided here.

A float model and a `Plan` go in, and the quantized model comes out. Read `write.py` first.
The names of the nodes and tensors that are added are part of the result, so do not change them.
"""
