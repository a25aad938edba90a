"""Scripts that give a model to a vendor's runtime, in a process of its own.

They import nothing of ptqflow, since a toolchain may need an environment of its own.
"""
