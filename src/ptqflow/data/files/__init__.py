"""List folders, and read text files and tables, for every kind of data.

Start with `tables.py`, the only reader of CSV, TSV, JSON and Parquet.
"""
