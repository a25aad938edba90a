"""The report that people read: one self-contained page."""
