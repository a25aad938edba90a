"""Arrays go in, from NumPy files, raw dumps, tables of numbers or Python, and samples come out.

Read `source` first.
"""
