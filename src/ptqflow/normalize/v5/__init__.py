"""Version 5 of the normalizer: version 4, for models with repeated names or optional inputs.

Stored plans need its results bit for bit, so it never changes.
"""
