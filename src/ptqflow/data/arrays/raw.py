"""Find the images in arrays of raw pixels."""

import numpy as np

from ptqflow.data.images.bit_depth import on_byte_scale
from ptqflow.data.recipe import Recipe
from ptqflow.graph.signature import describe
from ptqflow.utils.errors import InputError


def count_images(pixels: np.ndarray, recipe: Recipe) -> int | None:
    """Return the length of the batch axis, or None for a single image without one."""
    several = pixels.ndim == 4 or (pixels.ndim == 3 and not _channel_axes(pixels, recipe))
    return len(pixels) if several else None


def take_image(array: np.ndarray, row: int | None, recipe: Recipe, name: str) -> np.ndarray:
    """Return one image as height x width x channels, with its values unchanged."""
    pixels = np.asarray(array[row or 0] if row is not None or array.ndim == 4 else array)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not (axes := _channel_axes(pixels, recipe)):
        raise InputError(
            f"{name} is {describe(array.shape, array.dtype)}, which is no image of "
            f"{recipe.channels} channels.\nCheck the recipe's color."
        )
    return np.moveaxis(pixels, axes[0], -1)


def as_pixels(image: np.ndarray, recipe: Recipe, name: str) -> np.ndarray:
    """Convert to contiguous uint8 or float32 from 0 to 255, which OpenCV can resize."""
    if recipe.bit_depth:
        image = on_byte_scale(image, recipe.bit_depth, name)
    return np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)


def _channel_axes(pixels: np.ndarray, recipe: Recipe) -> list[int]:
    """Return the axes that could be the channels, starting with the model's layout."""
    axes = (0, 2) if recipe.layout == "nchw" else (2, 0)
    return [axis for axis in axes if pixels.shape[axis] == recipe.channels]
