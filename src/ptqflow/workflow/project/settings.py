"""Choose a new project's settings from its model and its data."""

import logging
from typing import Any

import onnx_ir as ir

from ptqflow.data.listing import list_entries
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import AUTO
from ptqflow.graph.feeding import fed_ports
from ptqflow.tasks.registry import DEFAULT, task_name
from ptqflow.workflow.config import build_config, nested

log = logging.getLogger(__name__)

SOURCES = {"calibration": "data.calibration", "evaluation": "data.evaluation"}
# TensorFlow's ImageNet classifiers put a background class in front of the 1000 classes.
IMAGENET_WITH_BACKGROUND = 1001


def first_settings(
    model: ir.Model, model_config: ModelConfig, arguments: dict[str, str]
) -> tuple[dict[str, Any], str]:
    """Return the settings by dotted key, and a comment on where the recipe comes from."""
    settings: dict[str, Any] = {"data.evaluation": None} | settings_from_shapes(model_config)
    settings["recipe"] = None if "preprocess.function" in arguments else AUTO
    settings |= arguments
    config = build_config(nested(settings))
    loader = config.preprocess.loader(fed_ports(model), config.data, model=model)
    loader.looks_for_labels = True
    # List both sources to check them. The last one decides the task.
    *_, entries = (
        list_entries(arguments[key], loader.function is not None, loader.takes_text, role)
        for role, key in SOURCES.items()
        if key in arguments
    )
    loader.check_recipe(entries[0].kind)
    origin = config.preprocess.auto.origin if loader.is_auto else None
    task = task_name(entries, None, loader)
    # The pipeline does not infer the task from nearby label folders, so write that task down.
    loader.looks_for_labels = False
    if task != task_name(entries, None, loader):
        settings["preprocess.task"] = task
    if task != DEFAULT or origin:
        log.info("The task is %s, with recipe %s.", task, settings["recipe"])
    return settings, f"from {origin}" if origin else ""


def settings_from_shapes(model_config: ModelConfig) -> dict[str, Any]:
    """The settings that follow from the model's inputs and outputs, whatever the recipe is."""
    settings: dict[str, Any] = {}
    if (model_config.outputs[0].shape or ())[-1:] == (IMAGENET_WITH_BACKGROUND,):
        settings["data.label_offset"] = 1
    # DETR's pixel_mask marks the padding in a batch. A single image has none, so it is all ones.
    if any(port.name == "pixel_mask" for port in model_config.inputs):
        settings["model.pin"] = {"pixel_mask": 1}
    return settings
