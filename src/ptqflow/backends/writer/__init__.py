"""Write a plan into a graph. Nothing is decided here.

A float model and a `Plan` go in, and the quantized model comes out. Read `write.py` first.
Do not rename the nodes and tensors that the writer adds: that would change every written model.
"""
