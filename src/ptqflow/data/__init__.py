"""From files and Python objects to a model's inputs."""

from ptqflow.data.images import list_images, read_image

__all__ = ["list_images", "read_image"]
