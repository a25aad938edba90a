"""The Python interface, which `ptqflow/__init__.py` exports.

This package checks the arguments and keeps the state; `quantizer` and `evaluation` do the work.
Read `functions.py` first, then `module.py`.
"""
