"""Turn image files into a model's input pixels, as the recipe says. Read `transform.py` first."""
