"""Turn the data that a user names into labelled, stored samples.

`splits.py` serves the pipeline and the command, and `reader.py` serves the library.
"""
