"""Settings that follow from a model's shapes."""

from typing import Any

from ptqflow.data.model_config.config import ModelConfig

IMAGENET_WITH_BACKGROUND = 1001


def fitting_settings(model_config: ModelConfig) -> dict[str, Any]:
    """Those that hold whatever the recipe is."""
    settings: dict[str, Any] = {}
    if (model_config.outputs[0].shape or ())[-1:] == (IMAGENET_WITH_BACKGROUND,):
        settings["data.label_offset"] = 1
    # It marks a batch's padding, and one picture has none.
    if any(port.name == "pixel_mask" for port in model_config.inputs):
        settings["model.pin"] = {"pixel_mask": 1}
    return settings
