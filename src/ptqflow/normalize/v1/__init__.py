"""Version 1 of the normalizer. Stored plans need its results bit for bit, so it never changes."""
