"""`recipe=auto`: the recipe that a model's own files describe."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ptqflow.base.errors import InputError, brief
from ptqflow.base.options import parse
from ptqflow.data.card import huggingface, timm, ultralytics
from ptqflow.data.card.card import Card
from ptqflow.data.recipe import AUTO, Recipe, named_recipes

log = logging.getLogger(__name__)

# Each gives the fields of a recipe, or None if the model is not its library's.
READERS = {
    "Ultralytics' metadata": ultralytics.recipe_fields,
    "preprocessor_config.json": huggingface.recipe_fields,
    "timm's config.json": timm.recipe_fields,
    "tokenizer.json": huggingface.text_fields,
}


def is_auto(source: object, folder: Path | None = None) -> bool:
    """A project's own recipe of that name comes first."""
    return isinstance(source, str) and source.lower() == AUTO and AUTO not in named_recipes(folder)


def described_recipe(card: Card) -> tuple[Recipe, str] | None:
    """The recipe, and where it is from."""
    for origin, read in READERS.items():
        try:
            if (fields := read(card)) is not None:
                return parse(Recipe, _without_nulls(fields), "recipe"), origin
        except (InputError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"No recipe follows from {origin} of {card}: "
                f"{brief(ValueError(cause.splitlines()[0])).rstrip('.')}.\n"
                "Name a recipe, or write one: see docs/own-model.md."
            ) from error
    return None


def usable_origin(card: Card) -> str | None:
    """For a caller that has a guess to fall back on: what gives the recipe, if anything does."""
    try:
        found = described_recipe(card)
    except InputError as error:
        log.warning("%s", str(error).partition("\n")[0])
        return None
    return found[1] if found else None


def auto_recipe(card: Card) -> Recipe:
    if found := described_recipe(card):
        return found[0]
    raise InputError(
        f"The recipe is auto, and {card} does not say how to prepare its data.\n"
        "Put its preprocessor_config.json, timm's config.json or its tokenizer.json beside it, "
        "or name a recipe."
    )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
