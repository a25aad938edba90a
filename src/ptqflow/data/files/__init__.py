"""Reading that every kind of data shares: a path goes in, and file names, text or rows come out.

Start with `tables`, the one reader of CSV, TSV, JSON and Parquet.
"""
