"""Turn files and Python objects into a model's inputs.

`listing.py` lists the files as entries, `loader.py` reads each entry through the `Source` for its
kind, and `samples.py` stores the resulting batches. Read `loader.py` first.
"""

from ptqflow.data.files.folders import list_images
from ptqflow.data.images.files import read_image

__all__ = ["list_images", "read_image"]
