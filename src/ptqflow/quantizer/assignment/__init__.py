"""Precision assignment: which precision each node gets, and why."""
