"""LiteRT's .tflite files. Start at `write.py`, which translates a Q/DQ model node by node."""
