"""Find the pictures in arrays of raw pixels."""

import numpy as np

from ptqflow.data.images.bit_depth import on_byte_scale
from ptqflow.data.recipe import Recipe
from ptqflow.graph.signature import describe
from ptqflow.utils.errors import InputError


def count_pictures(pixels: np.ndarray, recipe: Recipe) -> int | None:
    """None for one picture with no batch axis."""
    several = pixels.ndim == 4 or (pixels.ndim == 3 and not _channel_axes(pixels, recipe))
    return len(pixels) if several else None


def take_picture(given: np.ndarray, row: int | None, recipe: Recipe, name: str) -> np.ndarray:
    """As height x width x channels, with the values as they are."""
    pixels = np.asarray(given[row or 0] if row is not None or given.ndim == 4 else given)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not (axes := _channel_axes(pixels, recipe)):
        raise InputError(
            f"{name} is {describe(given.shape, given.dtype)}, which is no picture of "
            f"{recipe.channels} channels.\nCheck the recipe's color."
        )
    return np.moveaxis(pixels, axes[0], -1)


def as_pixels(picture: np.ndarray, recipe: Recipe, name: str) -> np.ndarray:
    """In a form that OpenCV resizes."""
    if recipe.bit_depth:
        picture = on_byte_scale(picture, recipe.bit_depth, name)
    return np.ascontiguousarray(picture, np.uint8 if picture.dtype == np.uint8 else np.float32)


def _channel_axes(pixels: np.ndarray, recipe: Recipe) -> list[int]:
    """Where a picture's channels may be, the model's own layout first."""
    axes = (0, 2) if recipe.layout == "nchw" else (2, 0)
    return [axis for axis in axes if pixels.shape[axis] == recipe.channels]
