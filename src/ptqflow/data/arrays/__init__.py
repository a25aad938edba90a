"""Make samples of NumPy files, raw dumps, number tables and Python arrays. Start at `source.py`."""
