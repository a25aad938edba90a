"""Scripts that run a model in a vendor's runtime. Each runs in a subprocess, under `worker.py`.

They import nothing of ptqflow, since a toolchain may need an environment of its own.
"""
