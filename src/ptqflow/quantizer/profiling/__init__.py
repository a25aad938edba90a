"""Measure a time table on this machine."""
