"""General helpers that know nothing of quantization: errors, settings, files and threads.

Every package may import these. Read `errors.py` first, for how a user is told of a problem.
"""
