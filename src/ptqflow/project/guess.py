"""Settings that follow from a model's shapes."""

from typing import Any

from ptqflow.data.card.card import Card

IMAGENET_WITH_BACKGROUND = 1001


def fitting_settings(card: Card) -> dict[str, Any]:
    """Those that hold whatever the recipe is."""
    settings: dict[str, Any] = {}
    if (card.outputs[0].shape or ())[-1:] == (IMAGENET_WITH_BACKGROUND,):
        settings["data.label_offset"] = 1
    # It marks a batch's padding, and one picture has none.
    if any(port.name == "pixel_mask" for port in card.inputs):
        settings["model.pin"] = {"pixel_mask": 1}
    return settings
