"""Compare a quantized model with its float model: fidelity, task accuracy, speed and size.

In go the two models and samples. Out come *figures*, the dict that metrics.json stores, which
`table` formats for the terminal and `report` for the browser.

Read `accuracy.py` first: it compares the two models' outputs. `verify.py` builds the checks on it
that every quantized model must pass, and `evaluate.py` the full evaluation.
"""
