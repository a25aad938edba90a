"""Version 3 of the normalizer: version 2, and global pooling in one spelling.

Stored plans need its results bit for bit, so it never changes.
"""
