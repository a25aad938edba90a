"""Version 4 of the normalizer: version 3, and layers in other spellings.

Stored plans need its results bit for bit, so it never changes.
"""
