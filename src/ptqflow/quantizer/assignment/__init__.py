"""Precision assignment: which precision each node gets, and why.

A model, a target, the user's settings and the solver's choices go in. An `Assignment` comes out,
with a precision and a reason for every node. Read `assign.py` first.
"""
