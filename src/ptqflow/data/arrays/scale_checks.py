"""Check that arrays are what the setting `normalized` says: raw pixels, or ready model inputs.

A wrong setting raises no error by itself. The float and the quantized model get the same wrong
inputs and still agree, so the report would not reveal the mistake.
"""

import logging
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ptqflow.data.images.bit_depth import FLOAT_BITS, OVERSHOOT
from ptqflow.data.recipe import Recipe
from ptqflow.utils.errors import InputError

# Where the recipe came from. "argument": the user passed it with this data. "settings": it is from
# params.yaml, and may be left over from another model. "default": no image recipe was chosen.
RecipeOrigin = Literal["argument", "settings", "default"]
# A logging level and a message.
Remark = tuple[int, str]

# A maximum under this value (about 16) suggests pixels from 0 to 1, and one above it 0 to 255.
BETWEEN_SCALES = math.sqrt(255)
UNUSED = "The recipe is not applied: arrays and dumps are taken as ready for the model."
IF_READY = "If it is ready for the model, set normalized to true."
IF_LOW = f"{IF_READY} If pixels can be so low, set the recipe's bit_depth."
IF_RAW = "If they are raw pixels from 0 to 255, set normalized to false."


@dataclass
class ValueRange:
    """The range of the finite values in all arrays so far."""

    low: float = math.inf
    high: float = -math.inf
    all_integers: bool = True

    def add(self, array: np.ndarray) -> None:
        if array.dtype.kind == "f":
            finite = np.isfinite(array)
            array = array if finite.all() else array[finite]
            self.all_integers = self.all_integers and bool((np.rint(array) == array).all())
        if array.size:
            self.low = min(self.low, float(array.min()))
            self.high = max(self.high, float(array.max()))

    def __str__(self) -> str:
        return f"from {self.low:.4g} to {self.high:.4g}"


def check_ready(
    values: ValueRange, feed: list[np.ndarray], recipe: Recipe, origin: RecipeOrigin
) -> Remark | None:
    """Check that arrays marked as normalized have a range that the recipe could produce.

    A mismatch is an error if the user passed the recipe with this data. With a recipe from the
    settings, the arrays must also be clearly images: in colour, or with integer pixels. (A
    spectrogram can be shaped like a grey image.) `feed` is one run's inputs.
    """
    first, is_explicit = feed[0], origin == "argument"
    is_image = len(feed) == 1 and first.ndim in (3, 4) and first.dtype.kind == "f"
    channels = {first.shape[-3], first.shape[-1]} & {1, 3} if is_image else set()
    ends = (np.array([[0], [255]]) / recipe.divisor - np.array(recipe.mean)) / np.array(recipe.std)
    expected = ValueRange(float(ends.min()), float(ends.max()))
    mismatch = _mismatch(values, expected) if channels else None
    # A recipe with another number of channels cannot have been meant for this model.
    if origin == "default" or (not is_explicit and recipe.channels not in channels):
        if mismatch != "raw" or not values.all_integers or values.high > 255:
            return None
        return logging.WARNING, (
            f"The arrays look like raw pixels, {values}, and are fed as they are. If the model "
            "takes scaled ones, name its recipe and set normalized to false."
        )
    is_colour = first.ndim == 4 and 3 in channels
    if mismatch is None or (mismatch == "outside" and not (is_explicit or is_colour)):
        level = logging.WARNING if is_explicit else logging.INFO
        return level, f"{UNUSED} {IF_RAW}" if channels else UNUSED
    cause = f"The data is taken as ready and runs {values}, but the recipe gives values {expected}."
    cure = IF_RAW if mismatch == "raw" else "Prepare the arrays as the recipe does, or give images."
    cure += " If the model takes such values, name no recipe, or correct its divisor, mean and std."
    could_be_pixels = (values.all_integers or is_colour) and values.high <= 255 * (1 + OVERSHOOT)
    is_certain = (mismatch == "raw" and could_be_pixels) or (mismatch == "scaled" and is_colour)
    if is_explicit or is_certain:
        raise InputError(f"{cause}\n{cure}")
    return logging.WARNING, f"{cause} {cure}"


def check_raw(values: ValueRange, recipe: Recipe) -> Remark | None:
    """Refuse raw pixels that look as if they had been scaled or normalized already."""
    if values.low >= values.high or recipe.bit_depth == FLOAT_BITS:
        return None
    cause = f"The data is taken as raw pixels and runs {values}"
    is_small = max(-values.low, values.high) < BETWEEN_SCALES
    if is_small and (not values.all_integers or values.high <= 1):
        cause += ", as values do that are scaled already."
        cure = f"{IF_READY} For pixels from 0 to 1, set the recipe's bit_depth to {FLOAT_BITS}."
        # If divisor, mean and std are all small, the recipe may really expect such small pixels.
        scale = recipe.divisor * max(*recipe.std, *map(abs, recipe.mean))
        if scale > BETWEEN_SCALES or recipe.bit_depth or recipe.decoder == "yolox":
            raise InputError(f"{cause}\n{cure}")
        return logging.WARNING, f"{cause} The recipe must be one for such values."
    if recipe.bit_depth is not None:
        return None
    if recipe.divisor == 255:
        if values.high > 255 * (1 + OVERSHOOT):
            raise InputError(f"{cause}, and the recipe's white is 255.\nSet its bit_depth.")
        if values.low < -255 * OVERSHOOT:
            raise InputError(f"{cause}, far below black.\n{IF_LOW}")
    elif values.low < -OVERSHOOT * recipe.divisor * min(recipe.mean) < 0:
        raise InputError(f"{cause}, as if the recipe's mean were taken off already.\n{IF_LOW}")
    return None


def _mismatch(values: ValueRange, expected: ValueRange) -> str | None:
    """Name the likely mistake, if the data's range differs from the range that the recipe gives.

    "raw": the data was not divided by 255. "scaled": it was divided, but the recipe keeps 0 to 255.
    "uncentred": the recipe's mean was not subtracted. "outside": out of range in any other way.
    """
    span, expected_span = values.high - values.low, expected.high - expected.low
    if span <= 0:
        return None
    slack = OVERSHOOT * expected_span
    if values.high > expected.high + slack:
        # True if, on a log scale, the data's maximum is nearer to 255 than to the recipe's maximum.
        is_near_255 = values.high**2 > 255 * max(expected.high, -expected.low)
        return "raw" if is_near_255 and values.low >= -255 * OVERSHOOT else "outside"
    is_narrow = span * BETWEEN_SCALES < expected_span and values.high < BETWEEN_SCALES
    if is_narrow and not values.all_integers:
        return "scaled"
    if values.low < expected.low - slack:
        return "outside"
    if 0 <= values.low < values.high <= 1 and span > 0.5 and expected.low < -OVERSHOOT:
        return "uncentred"
    return None
