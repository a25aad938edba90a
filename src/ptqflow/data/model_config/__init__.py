"""Read a model's preprocessing settings from its ONNX metadata and its library's config files.

`config.py` finds the files, and `auto.py` makes a recipe of them, with one reader for each library.
A setting that ptqflow cannot reproduce is refused, since ignoring it gives wrong inputs.
"""
