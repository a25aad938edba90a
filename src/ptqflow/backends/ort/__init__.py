"""Graph edits that make ONNX Runtime load a Q/DQ model, and fuse it as planned.

Most of them insert a fusion barrier (`fusions.py`). None changes a value.
"""
