"""Turn the data that a user names into labelled, stored samples.

`splits.py` serves the pipeline and the command. `reader.py` and `sources.py` serve the library.
"""
