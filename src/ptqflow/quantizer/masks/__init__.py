"""Keep attention masks working in a quantized model.

A graph and its calibration statistics go in, and the same statistics come out with new ranges for
the masks, since calibration samples without padding mask nothing. Read `ranges.py` first.
"""
