"""Apply a recipe to images, for one model input."""

import dataclasses
import logging
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ptqflow.data.images import sizes
from ptqflow.data.images.bit_depth import byte_step
from ptqflow.data.images.scaling import Scaling
from ptqflow.data.recipe import Recipe
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

OPENCV = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}


class Geometry(NamedTuple):
    """An image's original size, and its position and size in the model's input after resizing."""

    height: int
    width: int
    top: int
    left: int
    scaled_height: int
    scaled_width: int
    # The input's height and width.
    canvas: tuple[int, int]


class Transform:
    """Resizes, crops and pads images. Its `recipe` has the model's size and layout filled in."""

    def __init__(self, recipe: Recipe, ports: list[Port]) -> None:
        self.port = port = image_port(ports)
        shape = port.shape or ("?",) * 4
        layout = _layout(recipe, port, shape[-3:])
        channels, *stated = shape[-3:] if layout == "nchw" else (shape[-1], *shape[-3:-1])
        if isinstance(channels, int) and channels != recipe.channels:
            cure = {1: "Set the recipe's color to grey", 3: "Set the recipe's color to rgb or bgr"}
            raise InputError(
                f"Input {port} takes {channels} channels as {layout}, and the recipe gives "
                f"{recipe.channels}.\n{cure.get(channels, 'Check the layout, or pass arrays')}, "
                "or choose another recipe."
            )
        self.recipe = dataclasses.replace(recipe, layout=layout, size=_size(recipe, port, stated))
        depth = recipe.bit_depth if recipe.bit_depth != 8 else None
        if port.dtype == "int8":
            if recipe.divisor != 1 or set(recipe.mean) != {128} or set(recipe.std) != {1}:
                raise InputError(
                    f"Input {port} cannot hold pixels from 0 to 255.\nIf it takes them minus 128, "
                    "set the recipe's divisor to 1, mean to 128 and std to 1. Else give arrays."
                )
            depth = None
        elif not port.dtype.startswith("float"):
            if (recipe.divisor, *recipe.mean, *recipe.std) != (1, 0, 1):
                log.warning("Input %s takes raw pixels: the recipe's scaling is left out.", port)
            # An integer input gets the files' raw values, or bytes if its type has too few bits.
            if depth and depth > np.dtype(port.dtype).itemsize * 8 - (port.dtype[0] == "i"):
                log.warning("Input %s cannot hold %d bits: 256 levels are left.", port, depth)
                depth = None
            divisor = float(byte_step(depth or 8))
            self.recipe = dataclasses.replace(self.recipe, divisor=divisor, mean=(0.0,), std=(1.0,))
        self._stated, self._has_batch_axis = stated, len(shape) == 4
        recipe, axis = self.recipe, len(shape) - (3 if layout == "nchw" else 1)
        self.scaling = Scaling(recipe.divisor, recipe.mean, recipe.std, axis, port.dtype, depth)

    def apply(self, image: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """Turn an RGB image into the input's pixels. `scaling` normalizes them later."""
        if self.recipe.color == "grey":
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        elif self.recipe.color == "bgr":
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        return self.fit(image)

    def fit(self, image: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """Resize, crop and pad an image whose channels are in the model's colour order already."""
        recipe, geometry = self.recipe, self._geometry(*image.shape[:2])
        height, width = geometry.scaled_height, geometry.scaled_width
        scaled = resize(image, height, width, recipe.interpolation, recipe.antialias)
        if recipe.bit_depth and scaled.dtype != np.uint8:
            # Bicubic and Lanczos filters overshoot. Bytes saturate, so clip floats to match.
            scaled = scaled.clip(min(image.min(), 0), max(image.max(), 255))
        canvas = self._padded(np.atleast_3d(scaled), geometry)
        pixels = canvas.transpose(2, 0, 1) if recipe.layout == "nchw" else canvas
        return np.ascontiguousarray(pixels[None] if self._has_batch_axis else pixels), geometry

    def _geometry(self, height: int, width: int) -> Geometry:
        recipe = self.recipe
        scaled = sizes.scaled_size(recipe, (height, width))
        canvas = sizes.canvas_size(recipe, scaled)
        top, left = sizes.corner(recipe, scaled, canvas)
        is_cut = recipe.resize not in sizes.CROPS and (np.array(scaled) > canvas).any()
        stated = zip(self._stated, canvas, strict=True)
        if is_cut or any(isinstance(side, int) and side != got for side, got in stated):
            size = "x".join(map(str, scaled if is_cut else canvas))
            raise InputError(
                f"With the recipe's resize of {recipe.resize}, an image of {height}x{width} "
                f"becomes {size}, which does not fit input {self.port}.\n"
                "Set resize to crop, stretch or letterbox, as your application does."
            )
        return Geometry(height, width, top, left, *scaled, canvas)

    def _padded(self, scaled: np.ndarray, geometry: Geometry) -> np.ndarray:
        recipe, (height, width) = self.recipe, geometry.canvas
        visible = scaled[max(-geometry.top, 0) :, max(-geometry.left, 0) :][:height, :width]
        top, left = max(geometry.top, 0), max(geometry.left, 0)
        if recipe.pad_value == "mirror":
            bottom, right = height - top - len(visible), width - left - visible.shape[1]
            return np.pad(visible, ((top, bottom), (left, right), (0, 0)), "symmetric")
        mean = np.array(recipe.mean, np.float32) * np.float32(recipe.divisor)
        fill = mean if recipe.pad_value == "mean" else np.array(recipe.pad_value)
        # A fractional mean needs a float canvas.
        is_whole = np.array_equal(fill, fill.astype(np.uint8))
        canvas = np.empty((height, width, recipe.channels), scaled.dtype if is_whole else "f4")
        canvas[:] = fill
        canvas[top:, left:][: len(visible), : visible.shape[1]] = visible
        return canvas


def resize(pixels: np.ndarray, height: int, width: int, method: str, antialias: bool) -> np.ndarray:
    """Resize with OpenCV. To antialias, use Pillow instead, as torchvision does."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if not antialias or method == "area":
        return cv2.resize(pixels, (width, height), interpolation=OPENCV[method])

    def scaled(part: np.ndarray) -> np.ndarray:
        kernel = Image.Resampling[method.upper()]
        return np.asarray(Image.fromarray(part).resize((width, height), kernel))

    if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
        return scaled(pixels)
    # Pillow supports floats only in single-channel images.
    return np.dstack([scaled(plane) for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0)])


def image_port(ports: list[Port]) -> Port:
    if len(ports) != 1 or (ports[0].shape is not None and len(ports[0].shape) not in (3, 4)):
        raise InputError(
            f"A recipe feeds one image, and the model takes {', '.join(map(str, ports))}.\n"
            "Fix the others with model.pin, such as {pixel_mask: 1}, or give .npz files keyed by "
            "input name, or a preprocessing function."
        )
    return ports[0]


def _layout(recipe: Recipe, port: Port, shape: tuple[int | str, ...]) -> Literal["nchw", "nhwc"]:
    if recipe.layout != "auto":
        return recipe.layout
    is_first, is_last = shape[0] in (1, 3), shape[2] in (1, 3)
    if is_first and is_last and shape[0] != shape[2]:
        return "nchw" if shape[0] == recipe.channels else "nhwc"
    if not (is_first or is_last):
        # Optimum's exports leave the channel axis dynamic, but name it.
        is_first, is_last = ("channel" in str(shape[axis]).lower() for axis in (0, 2))
    if is_first == is_last:
        cure = "Set the recipe's layout to nchw or nhwc."
        raise InputError(f"Input {port} does not show where its colour channels are.\n{cure}")
    return "nchw" if is_first else "nhwc"


def _size(recipe: Recipe, port: Port, stated: list[int | str]) -> tuple[int, ...] | None:
    fixed = [length if isinstance(length, int) else None for length in stated]
    is_resized = recipe.resize != "none"
    conflicts = sizes.has_free_size(recipe) and any(fixed) if is_resized else recipe.size
    if conflicts:
        cure = f"Set the recipe's resize to crop, stretch or letterbox instead of {recipe.resize}."
        raise InputError(f"Input {port} or the recipe fixes a size.\n{cure}")
    if not is_resized:
        return None
    chosen = recipe.size or recipe.default_size or (0,)
    size = tuple(side or other for side, other in zip(fixed, (chosen[0], chosen[-1]), strict=True))
    if recipe.size and size != (chosen[0], chosen[-1]):
        cause = f"The recipe's size is {chosen[0]}x{chosen[-1]}, but the model takes {port}"
        raise InputError(f"{cause}.\nLeave size unset, and it comes from the model.")
    if not all(size):
        cure = "Set the recipe's size, or its resize to none."
        raise InputError(f"Input {port} leaves the image's size free.\n{cure}")
    return size
