"""Exact rewrites that bring any float model into the one form that the planner knows."""
