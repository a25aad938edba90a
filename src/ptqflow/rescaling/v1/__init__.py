"""Version 1 of the rescales. Stored plans need its results bit for bit, so it never changes."""
