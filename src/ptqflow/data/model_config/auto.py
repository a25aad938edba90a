"""`recipe=auto`: build the recipe that a model's config files describe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.model_config import audio, huggingface, image_processor, timm, ultralytics
from ptqflow.data.model_config.config import NAME_A_RECIPE, ModelConfig, UnsupportedError
from ptqflow.data.model_config.image_processor import Undecided
from ptqflow.data.recipe import AUTO, Recipe, named_recipes
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import parse

# Each reader returns a recipe's fields, or None if the model is not from its library.
IMAGE_READERS = {
    "Ultralytics' metadata": ultralytics.recipe_fields,
    "the image processor's config": image_processor.recipe_fields,
    "timm's config.json": timm.recipe_fields,
}
READERS = {
    # Audio comes first, since its config file has the same name as an image processor's.
    "preprocessor_config.json": audio.recipe_fields,
    **IMAGE_READERS,
    "tokenizer.json": huggingface.text_fields,
}
# If the user sets all of these fields, images can be read without any config file.
WHOLE_RECIPE = ("resize", "color", "divisor", "mean", "std")


class AutoRecipe(NamedTuple):
    """The result of `recipe=auto`. Its `error` is raised later, if the data needs a recipe."""

    # The user's overrides are applied already.
    recipe: Recipe
    # The key in READERS that gave the recipe, if any did.
    origin: str | None
    is_for_images: bool
    # Why the config files gave no recipe, such as a setting that ptqflow cannot reproduce.
    error: InputError | None = None


def is_auto(source: object, folder: Path | None = None) -> bool:
    """Tell whether `source` means "auto". A project's recipe of that name takes precedence."""
    return isinstance(source, str) and source.lower() == AUTO and AUTO not in named_recipes(folder)


def auto_recipe(config: ModelConfig, overrides: Mapping[str, Any]) -> AutoRecipe:
    error = None
    try:
        recipe, origin = _read_recipe(config, overrides)
    except InputError as refusal:
        recipe, origin, error = Recipe(), None, refusal
    is_for_images = origin in IMAGE_READERS
    if not is_for_images and overrides.keys() >= set(WHOLE_RECIPE):
        is_for_images, error = True, None
    return AutoRecipe(recipe.override(overrides, "preprocess"), origin, is_for_images, error)


def _read_recipe(config: ModelConfig, overrides: Mapping[str, Any]) -> tuple[Recipe, str | None]:
    for origin, read in READERS.items():
        try:
            if (fields := read(config)) is not None:
                return _checked(fields, overrides, config, origin in IMAGE_READERS), origin
        except UnsupportedError:
            raise
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            cause = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else str(error)
            cause, _, cure = cause.partition("\n")
            cause = f"No recipe follows from {origin} of {config}: {cause.rstrip('.')}."
            raise InputError(f"{cause}\n{cure or NAME_A_RECIPE}") from error
    return Recipe(), None


def _checked(
    fields: dict[str, Any], overrides: Mapping[str, Any], config: ModelConfig, is_for_images: bool
) -> Recipe:
    for key, value in fields.items():
        if isinstance(value, Undecided) and key not in overrides:
            cure = f"Set preprocess.{key} to what your application does, or name a recipe."
            raise InputError(f"{value.reason}.\n{cure}")
    decided = {k: v for k, v in fields.items() if v is not None and not isinstance(v, Undecided)}
    if overrides.keys() & {"resize", "crop_fraction"}:
        decided.pop("resize_to", None)  # It belongs to the resizing that the user has replaced.
    if is_for_images and not config.fixed_channels:
        decided["layout"] = "nchw"  # All these libraries export from PyTorch.
    return parse(Recipe, decided, "recipe")
