"""Write a plan into a graph. Nothing is decided here.

A float model and a `Plan` go in, and the quantized model comes out. Read `write.py` first.
Keep the names that the writer gives to new nodes and tensors, since they end up in users' models.
"""
