"""Fitting each layer's integer weights and bias to the float model's results."""
