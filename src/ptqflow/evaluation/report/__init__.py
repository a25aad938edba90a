"""The HTML report: one self-contained page about a quantized model.

`page.py` fills in the template, page.html, with the results of `layers`, `samples` and `times`.
`advice` gives the verdict, and suggests other settings.
"""
