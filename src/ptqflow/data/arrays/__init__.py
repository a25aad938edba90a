"""Arrays and raw dumps, in files or from Python."""
