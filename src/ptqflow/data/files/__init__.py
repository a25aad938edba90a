"""List folders, and read text files and tables, for every kind of data.

Start with `tables.py`, which reads tables in CSV, TSV, JSON and Parquet.
"""
