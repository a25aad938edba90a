"""Grids, histograms and range selection. Nothing here knows about graphs."""
