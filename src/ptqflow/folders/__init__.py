"""Export folders: several graphs, a tokenizer and configs, as a user's library loads them.

Read `folder.py` first.
"""
