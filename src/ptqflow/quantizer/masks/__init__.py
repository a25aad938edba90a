"""Keep attention masks working in a quantized model.

A graph and its calibration statistics go in. The statistics come out with those of the masks
replaced, since calibration data may never have used them. Read `ranges.py` first.
"""
