"""Tell from their values whether arrays are raw pixels or ready for the model.

Either mistake runs without an error, and the float model agrees with the quantized one on the
same wrong inputs, so no later figure shows it.
"""

import logging
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ptqflow.data.images.bit_depth import FLOAT_BITS, OVERSHOOT
from ptqflow.data.recipe import Recipe
from ptqflow.utils.errors import InputError

# A recipe that is an `argument` was asked for with this data. One from `settings` may be left
# over, as params.yaml may have one for any model. A `default` says nothing about pictures.
RecipeOrigin = Literal["argument", "settings", "default"]
Remark = tuple[int, str]

# Halfway, as a ratio, between a white of 1 and a white of 255.
BETWEEN_SCALES = math.sqrt(255)
UNUSED = "The recipe is not applied: arrays and dumps are taken as ready for the model."
IF_READY = (
    "If it is ready for the model, set normalized to true. If pixels can be so low, set the "
    "recipe's bit_depth."
)
IF_RAW = "If they are raw pixels from 0 to 255, set normalized to false."


@dataclass
class Extent:
    """The finite values of all arrays so far."""

    low: float = math.inf
    high: float = -math.inf
    whole: bool = True

    def add(self, array: np.ndarray) -> None:
        if array.dtype.kind == "f":
            finite = np.isfinite(array)
            array = array if finite.all() else array[finite]
            self.whole = self.whole and bool((np.rint(array) == array).all())
        if array.size:
            self.low = min(self.low, float(array.min()))
            self.high = max(self.high, float(array.max()))

    def __str__(self) -> str:
        return f"from {self.low:.4g} to {self.high:.4g}"


def check_ready(
    found: Extent, feed: list[np.ndarray], recipe: Recipe, origin: RecipeOrigin
) -> Remark | None:
    """Refuse what is plainly not the recipe's result, or return what there is to say.

    `feed` is one run's inputs. Spectrograms and features can be shaped like grey pictures, so
    unless the recipe was asked for, only colour pictures and whole pixel values are refused.
    """
    first, named = feed[0], origin == "argument"
    is_picture = len(feed) == 1 and first.ndim in (3, 4) and first.dtype.kind == "f"
    channels = {first.shape[-3], first.shape[-1]} & {1, 3} if is_picture else set()
    wanted = _recipe_range(recipe)
    fault = _fault(found, wanted) if channels else None
    # A recipe for other channels cannot have been meant for this model.
    if origin == "default" or (not named and recipe.channels not in channels):
        if fault != "raw" or not found.whole or found.high > 255:
            return None
        return logging.WARNING, (
            f"The arrays look like raw pixels, {found}, and are fed as they are. If the model "
            "takes scaled ones, name its recipe and set normalized to false."
        )
    colour = first.ndim == 4 and 3 in channels
    if fault is None or (fault == "outside" and not (named or colour)):
        level = logging.WARNING if named else logging.INFO
        return level, f"{UNUSED} {IF_RAW}" if channels else UNUSED
    cause = f"The data is taken as ready for the model and runs {found}, but the recipe gives "
    cause += f"values {wanted}."
    cure = IF_RAW if fault == "raw" else "Prepare the arrays as the recipe does, or give pictures."
    cure += " If the model takes such values, "
    cure += "name no recipe, or set its divisor, mean and std to the model's."
    is_raw = fault == "raw" and (found.whole or colour) and found.high <= 255 * (1 + OVERSHOOT)
    if named or is_raw or (fault == "narrow" and colour):
        raise InputError(f"{cause}\n{cure}")
    return logging.WARNING, f"{cause} {cure}"


def check_raw(found: Extent, recipe: Recipe) -> Remark | None:
    """The same for arrays that are said to be raw pixels."""
    if found.low >= found.high or recipe.bit_depth == FLOAT_BITS:
        return None
    said = f"The data is taken as raw pixels and runs {found}"
    if max(-found.low, found.high) < BETWEEN_SCALES and (not found.whole or found.high <= 1):
        cause = f"{said}, as values do that are scaled already."
        cure = (
            "If they are ready for the model, set normalized to true. If they are pixels from "
            f"0 to 1, set the recipe's bit_depth to {FLOAT_BITS}."
        )
        # With a divisor of 1, a recipe may be meant for such values.
        step = recipe.divisor * max(*recipe.std, *map(abs, recipe.mean))
        if step > BETWEEN_SCALES or recipe.bit_depth or recipe.decoder == "yolox":
            raise InputError(f"{cause}\n{cure}")
        return logging.WARNING, f"{cause} The recipe must be one for such values."
    if recipe.bit_depth is None and recipe.divisor == 255:
        if found.high > 255 * (1 + OVERSHOOT):
            raise InputError(f"{said}, and the recipe's white is 255.\nSet its bit_depth.")
        if found.low < -255 * OVERSHOOT:
            raise InputError(f"{said}, far below black.\n{IF_READY}")
    elif recipe.bit_depth is None and _mean_is_gone(found, recipe):
        raise InputError(f"{said}, as if the recipe's mean were taken off already.\n{IF_READY}")
    return None


def _mean_is_gone(found: Extent, recipe: Recipe) -> bool:
    return found.low < -OVERSHOOT * recipe.divisor * min(recipe.mean) < 0


def _recipe_range(recipe: Recipe) -> Extent:
    ends = (np.array([[0], [255]]) / recipe.divisor - np.array(recipe.mean)) / np.array(recipe.std)
    return Extent(float(ends.min()), float(ends.max()))


def _fault(found: Extent, wanted: Extent) -> Literal["raw", "narrow", "unit", "outside"] | None:
    """Raw pixels, values on a far smaller scale, 0 to 1 with no mean taken off, or others."""
    span, wanted_span = found.high - found.low, wanted.high - wanted.low
    if span <= 0:
        return None
    slack = OVERSHOOT * wanted_span
    if found.high > wanted.high + slack:
        nearer_to_bytes = found.high**2 > 255 * max(wanted.high, -wanted.low)
        return "raw" if nearer_to_bytes and found.low >= -255 * OVERSHOOT else "outside"
    if span * BETWEEN_SCALES < wanted_span and found.high < BETWEEN_SCALES and not found.whole:
        return "narrow"
    if found.low < wanted.low - slack:
        return "outside"
    if 0 <= found.low < found.high <= 1 and span > 0.5 and wanted.low < -OVERSHOOT:
        return "unit"
    return None
