"""`recipe=auto`: the recipe that a model's own files describe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.model_config import audio, huggingface, image_processor, timm, ultralytics
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.images import Undecided, image_input
from ptqflow.data.recipe import AUTO, Recipe, named_recipes
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import parse

# Each gives the fields of a recipe, or None if the model is not its library's.
PICTURE_READERS = {
    "Ultralytics' metadata": ultralytics.recipe_fields,
    "the image processor's config": image_processor.recipe_fields,
    "timm's config.json": timm.recipe_fields,
}
READERS = {
    # First, since a feature extractor's file has the same name as an image processor's.
    "preprocessor_config.json": audio.recipe_fields,
    **PICTURE_READERS,
    "tokenizer.json": huggingface.text_fields,
}
# Overrides that have all of these are a recipe for pictures by themselves.
WHOLE_RECIPE = ("resize", "color", "divisor", "mean", "std")


class AutoRecipe(NamedTuple):
    """Arrays and the user's own functions need no recipe, so what is amiss waits for its use."""

    # With the overrides.
    recipe: Recipe
    # The files that gave it, if any did.
    origin: str | None
    is_for_images: bool
    # Why the model's files could not be followed.
    error: InputError | None = None


def is_auto(source: object, folder: Path | None = None) -> bool:
    """A project's own recipe of that name comes first."""
    return isinstance(source, str) and source.lower() == AUTO and AUTO not in named_recipes(folder)


def auto_recipe(model_config: ModelConfig, overrides: Mapping[str, Any]) -> AutoRecipe:
    error = None
    try:
        recipe, origin = _described(model_config, overrides)
    except InputError as refusal:
        recipe, origin, error = Recipe(), None, refusal
    is_for_images = origin in PICTURE_READERS
    if not is_for_images and overrides.keys() >= set(WHOLE_RECIPE):
        is_for_images, error = True, None
    return AutoRecipe(recipe.override(overrides, "preprocess"), origin, is_for_images, error)


def _described(
    model_config: ModelConfig, overrides: Mapping[str, Any]
) -> tuple[Recipe, str | None]:
    for origin, read in READERS.items():
        try:
            if (fields := read(model_config)) is not None:
                return _checked(fields, overrides, model_config, origin in PICTURE_READERS), origin
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            cause = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else str(error)
            cause, _, cure = cause.partition("\n")
            raise InputError(
                f"No recipe follows from {origin} of {model_config}: {cause.rstrip('.')}.\n"
                + (cure or "Name a recipe or write one, or give arrays or a preprocess.function.")
            ) from error
    return Recipe(), None


def _checked(
    fields: Mapping[str, Any],
    overrides: Mapping[str, Any],
    model_config: ModelConfig,
    is_for_images: bool,
) -> Recipe:
    for key, value in fields.items():
        if isinstance(value, Undecided) and key not in overrides:
            raise InputError(
                f"{value.reason}.\nSet preprocess.{key} to what your application does, or name "
                "a recipe."
            )
    given = {k: v for k, v in fields.items() if v is not None and not isinstance(v, Undecided)}
    if overrides.keys() & {"resize", "crop_fraction"}:
        given.pop("resize_to", None)
    shape = (port.shape or ())[-3::2] if (port := image_input(model_config)) else ()
    if is_for_images and not {1, 3} & set(shape):
        given["layout"] = "nchw"  # As in PyTorch, which all these libraries export from.
    return parse(Recipe, given, "recipe")
