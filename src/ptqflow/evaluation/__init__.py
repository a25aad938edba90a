"""Accuracy, fidelity and speed of a quantized model, beside its float model."""
