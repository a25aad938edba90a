"""A recipe applied for one model input."""

import dataclasses
import logging
from typing import Literal, NamedTuple

import cv2
import numpy as np

from ptqflow.base.errors import InputError
from ptqflow.data.pictures.depth import byte_step
from ptqflow.data.pictures.resize import resize
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Scaling
from ptqflow.graph.signature import Port

log = logging.getLogger(__name__)

# With these, the size of the input follows each picture's.
FREE_SIZES = ("fit", "closest", "none")


class Geometry(NamedTuple):
    """Where a picture of `height` x `width` lies in the model's input, in the input's pixels."""

    height: int
    width: int
    top: int
    left: int
    scaled_height: int
    scaled_width: int
    # The input's height and width.
    canvas: tuple[int, int]


class Transform:
    """`recipe` is the given one with the model's size and layout filled in."""

    def __init__(self, recipe: Recipe, ports: list[Port]) -> None:
        self.port = port = _image_port(ports)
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
        if not port.dtype.startswith("float"):
            if (recipe.divisor, *recipe.mean, *recipe.std) != (1, 0, 1):
                log.warning("Input %s takes raw pixels: the recipe's scaling is left out.", port)
            # An integer input gets the files' own values if it can hold them, and else bytes.
            if depth and depth > np.dtype(port.dtype).itemsize * 8 - (port.dtype[0] == "i"):
                log.warning("Input %s cannot hold %d bits: 256 levels are left.", port, depth)
                depth = None
            divisor = float(byte_step(depth or 8))
            self.recipe = dataclasses.replace(self.recipe, divisor=divisor, mean=(0.0,), std=(1.0,))
        self._has_batch_axis = len(shape) == 4
        axis = len(shape) - (3 if layout == "nchw" else 1)
        self.scaling = Scaling(
            self.recipe.divisor, self.recipe.mean, self.recipe.std, axis, port.dtype, depth
        )

    def apply(self, picture: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """From an RGB picture to the input's pixels, which `scaling` has yet to normalize."""
        if self.recipe.color == "grey":
            picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
        elif self.recipe.color == "bgr":
            picture = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)
        return self.fit(picture)

    def fit(self, picture: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """As `apply`, for height x width x channels that are in the model's colour order."""
        recipe, at = self.recipe, self._geometry(*picture.shape[:2])
        scaled = resize(
            picture, at.scaled_height, at.scaled_width, recipe.interpolation, recipe.antialias
        )
        if recipe.bit_depth and scaled.dtype != np.uint8:
            # As with bytes, resizing gives nothing darker than black or brighter than white.
            scaled = scaled.clip(min(picture.min(), 0), max(picture.max(), 255))
        height, width = at.canvas
        canvas = np.full((height, width, recipe.channels), recipe.pad_value, scaled.dtype)
        visible = np.atleast_3d(scaled)[max(-at.top, 0) :, max(-at.left, 0) :][:height, :width]
        canvas[max(at.top, 0) :, max(at.left, 0) :][: len(visible), : visible.shape[1]] = visible
        pixels = canvas.transpose(2, 0, 1) if recipe.layout == "nchw" else canvas
        return np.ascontiguousarray(pixels[None] if self._has_batch_axis else pixels), at

    def _geometry(self, height: int, width: int) -> Geometry:
        recipe, have = self.recipe, np.array([height, width])
        want = have if recipe.size is None else np.array(recipe.size)
        usual = "down" if recipe.resize in ("letterbox", "fit") else "nearest"
        rounding = recipe.size_rounding or usual
        if (rounding, recipe.resize) == ("torchvision", "none"):
            rounding = usual  # torchvision has no such step.

        def whole(sides: np.ndarray, step: int = 1) -> np.ndarray:
            steps = (
                np.rint(sides / step) if rounding == "nearest" else np.floor(sides / step + 1e-9)
            )
            return np.asarray(np.maximum(steps, 1) * step)

        corner = np.zeros(2, int)
        if recipe.resize in FREE_SIZES:
            scaled = want = whole(have * _free_ratio(recipe.resize, have, want), recipe.multiple_of)
        elif recipe.resize == "stretch":
            scaled = want
        elif recipe.resize == "letterbox":
            scaled = whole(have * (want / have).min())
            corner = (want - scaled) // 2 if recipe.pad_at == "centre" else corner
        else:
            scaled = whole(want / recipe.crop_fraction)
            scaled = whole(have * (scaled / have).max()) if recipe.resize == "crop" else scaled
            corner = -(np.rint if rounding == "torchvision" else np.floor)((scaled - want) / 2)
        top, left, scaled_height, scaled_width = map(int, (*corner, *scaled))
        canvas = int(want[0]), int(want[1])
        return Geometry(height, width, top, left, scaled_height, scaled_width, canvas)


def _free_ratio(resize: str, have: np.ndarray, want: np.ndarray) -> float:
    if resize == "fit":
        return float(min(want.min() / have.min(), want.max() / have.max()))
    return float(min((want / have).tolist(), key=lambda ratio: abs(ratio - 1)))


def _image_port(ports: list[Port]) -> Port:
    if len(ports) != 1 or (ports[0].shape is not None and len(ports[0].shape) not in (3, 4)):
        raise InputError(
            f"A recipe feeds one picture, and the model takes {', '.join(map(str, ports))}.\n"
            "Fix the others with model.pin, such as {pixel_mask: 1}, or give .npz files keyed by "
            "input name, or a preprocessing function."
        )
    return ports[0]


def _layout(recipe: Recipe, port: Port, shape: tuple[int | str, ...]) -> Literal["nchw", "nhwc"]:
    if recipe.layout != "auto":
        return recipe.layout
    first, last = shape[0] in (1, 3), shape[2] in (1, 3)
    if first == last and not (first and shape[0] != shape[2]):
        raise InputError(
            f"Input {port} does not show where its colour channels are.\n"
            "Set the recipe's layout to nchw or nhwc."
        )
    return "nchw" if first and (not last or shape[0] == recipe.channels) else "nhwc"


def _size(recipe: Recipe, port: Port, stated: list[int | str]) -> tuple[int, ...] | None:
    fixed = [length if isinstance(length, int) else None for length in stated]
    if (recipe.resize in FREE_SIZES and any(fixed)) or (recipe.resize == "none" and recipe.size):
        raise InputError(
            f"The recipe's resize is {recipe.resize}, but input {port} or the recipe fixes a "
            "size.\nSet resize to crop, stretch or letterbox."
        )
    if recipe.resize == "none":
        return None
    given = recipe.size or recipe.default_size or (0,)
    size = tuple(f or g for f, g in zip(fixed, (given[0], given[-1]), strict=True))
    if recipe.size and size != (given[0], given[-1]):
        raise InputError(
            f"The recipe's size is {given[0]}x{given[-1]}, but the model takes {port}.\n"
            "Leave size unset, and it comes from the model."
        )
    if not all(size):
        raise InputError(
            f"Input {port} leaves the picture's size free.\n"
            "Set the recipe's size, or its resize to none."
        )
    return size
