"""Measure a time table on this machine, for `ptqflow profile`. Read `measure.py` first."""
