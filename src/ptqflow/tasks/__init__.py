"""Tasks, such as classification and detection: their labels, metrics and views in the report.

A task takes the float and the quantized model's outputs, and gives a `Score` for each metric. Read
`task.py` first, then `registry.py` for the table of tasks. `datasets/` reads the labelled splits.
"""
