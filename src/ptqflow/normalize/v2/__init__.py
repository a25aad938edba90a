"""Version 2 of the normalizer: version 1, and spellings that ONNX Runtime can run quantized.

Stored plans need its results bit for bit, so it never changes.
"""
