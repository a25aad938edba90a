"""The records and the arithmetic of quantization, with no code that edits or runs a graph.

Read `quant_params.py` first. `statistics.py` and `sensitivity.py` hold what calibration measures,
`ranges/` chooses a range from the statistics, and `plan.py` records the quantizer's decisions.
"""
