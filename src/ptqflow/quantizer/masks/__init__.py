"""Keep attention masks working in a quantized model.

If no calibration sample has padding, a mask's calibrated range misses the value that hides a token.
This package finds the masks in the graph, and corrects their statistics. Read `ranges.py` first.
"""
