"""Measuring a float model's activations."""
