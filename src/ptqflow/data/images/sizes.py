"""Compute an image's resized size, and its position in the model's input."""

import math

from ptqflow.data.recipe import Recipe

Sides = tuple[int, int]
# With these resize modes, the model input's size varies by image, unless `resize_to` is set.
FREE_SIZES = ("fit", "within", "closest", "none")
CROPS = ("crop", "squash")


def has_free_size(recipe: Recipe) -> bool:
    return recipe.resize in FREE_SIZES and not recipe.resize_to


def scaled_size(recipe: Recipe, image: Sides) -> Sides:
    """Return the height and width that an image is resized to, before any crop or padding."""
    wanted = recipe.resize_to or recipe.size or image
    height, width = wanted[0], wanted[-1]
    usual = "down" if recipe.resize in ("letterbox", "fit", "within") else "nearest"
    rounding: str = recipe.size_rounding or usual
    if recipe.resize in CROPS and not recipe.resize_to:
        height = _rounded(height / recipe.crop_fraction, rounding)
        width = _rounded(width / recipe.crop_fraction, rounding)
    if recipe.resize in ("stretch", "squash"):
        return height, width
    if rounding == "torchvision" and (recipe.resize == "none" or height != width):
        rounding = usual  # torchvision has no such resize, so use the default rounding.
    ratios = height / image[0], width / image[1]
    if recipe.resize == "crop":
        ratio = max(ratios)
    elif recipe.resize == "fit":
        ratio = min(min(height, width) / min(image), max(height, width) / max(image))
    elif recipe.resize in ("letterbox", "within"):
        ratio = min(ratios)
    else:
        ratio = min(ratios, key=lambda ratio: abs(ratio - 1)) if recipe.resize == "closest" else 1
    sides = [side * ratio for side in image]
    if rounding.startswith("transformers") and recipe.resize == "fit":
        sides = [*_fitted_as_in_transformers(image, min(height, width), max(height, width))]
    elif rounding.startswith("transformers") and recipe.resize == "within":
        sides = [int(side) for side in sides]  # transformers truncates even 639.9999999.
    step = recipe.multiple_of if recipe.resize in FREE_SIZES else 1
    return _rounded(sides[0], rounding, step), _rounded(sides[1], rounding, step)


def canvas_size(recipe: Recipe, scaled: Sides) -> Sides:
    size = None if has_free_size(recipe) else recipe.size
    sides = (size[0], size[-1]) if size else scaled
    if not (step := recipe.pad_multiple):
        return sides
    # As in Swin2SR, mirror padding always adds pixels: with a step of 8, a side of 64 becomes 72.
    height, width = (side + (recipe.pad_value == "mirror") for side in sides)
    return math.ceil(height / step) * step, math.ceil(width / step) * step


def corner(recipe: Recipe, scaled: Sides, canvas: Sides) -> Sides:
    """Return the resized image's top and left in the input. Negative values mean a crop."""

    def start(spare: int) -> int:
        if recipe.resize not in CROPS:
            return spare // 2 if recipe.pad_at == "centre" else 0
        if spare < 0 and recipe.size_rounding == "torchvision":
            return round(spare / 2)
        return math.trunc(spare / 2)

    return start(canvas[0] - scaled[0]), start(canvas[1] - scaled[1])


def _rounded(side: float, rounding: str, step: int = 1) -> int:
    """Round a side to a multiple of `step`. The 1e-9 keeps 639.9999999 from losing a pixel."""
    if rounding == "nearest":
        steps = round(side / step)
    elif rounding == "transformers_up":
        steps = math.ceil(int(side + 1e-9) / step)
    else:
        steps = math.floor(side / step + (0.5 if rounding == "half_up" else 1e-9))
    return max(steps, 1) * step


def _fitted_as_in_transformers(image: Sides, shortest: int, longest: int) -> Sides:
    """Repeat the exact arithmetic of transformers, so that both sides get the same rounding."""
    short, long = sorted(image)
    exact = longest * short / long if long / short * shortest > longest else shortest
    if round(exact) == short:
        return image
    sides = round(exact), int(exact * long / short)
    return sides if image[0] <= image[1] else (sides[1], sides[0])
