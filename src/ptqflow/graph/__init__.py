"""Loading, saving, querying and editing ONNX models, as onnx-ir graphs.

Start with `layer.py`, whose `Layer` shows every weighted operator as a matrix and a bias. `edit.py`
has the helpers that all graph code uses, and `files.py` loads and saves models. Most other files
find one kind of structure, such as tied embeddings or box decoding, and change nothing.
"""
