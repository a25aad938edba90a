"""Scripts that run a model in a vendor's runtime. `worker.py` starts each in its own process.

They import nothing of ptqflow, since a toolchain may need an environment of its own.
"""
