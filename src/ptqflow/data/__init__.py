"""Turn files and Python objects into a model's inputs.

`listing.py` makes an `Entry` for each file. `loader.py` reads the entries with a `Source` for their
kind, such as images or audio. `samples.py` stores the resulting batches. Read `loader.py` first.
"""

from ptqflow.data.files.folders import list_images
from ptqflow.data.images.files import read_image

__all__ = ["list_images", "read_image"]
