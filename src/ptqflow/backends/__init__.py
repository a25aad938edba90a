"""Targets, and writing a plan as the Q/DQ model that their runtimes run fastest."""
