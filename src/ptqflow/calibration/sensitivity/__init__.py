"""Measuring how much of each rounding error reaches the outputs, by one backward pass."""
