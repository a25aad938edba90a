"""From a calibrated model to a plan: each node's precision, then the numbers."""
