"""The HTML report: one self-contained page about a quantized model.

`findings.py` collects what the page shows besides the figures, from `layers`, `samples` and
`times`. `advice` and `faster` suggest other settings. `page.py` fills in the template, page.html.
"""
