"""From files and Python objects to a model's inputs."""

from ptqflow.data.files.folders import list_images
from ptqflow.data.images.files import read_image

__all__ = ["list_images", "read_image"]
