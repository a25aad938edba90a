"""Turn a sample's arrays into the feed for one run of a model.

`feeds.py` matches arrays to inputs, `batching.py` forms batches, and `supply.py` adds the masks,
caches and states that the data leaves out. Only an input with a `Port.role` may be left out.
"""
