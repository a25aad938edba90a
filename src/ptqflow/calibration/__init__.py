"""Rescaling a float model's channels, and measuring its activations."""
