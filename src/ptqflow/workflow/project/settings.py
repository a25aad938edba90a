"""A new project's settings, from its model and its data."""

import logging
from typing import Any

import onnx_ir as ir

from ptqflow.data.listing import list_entries
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import AUTO
from ptqflow.graph.feeding import fed_ports
from ptqflow.tasks.registry import DEFAULT, task_name
from ptqflow.workflow.config import build_config, nested
from ptqflow.workflow.project.guess import fitting_settings

log = logging.getLogger(__name__)

SOURCES = {"calibration": "data.calibration", "evaluation": "data.evaluation"}


def first_settings(
    model: ir.Model, model_config: ModelConfig, given: dict[str, str]
) -> tuple[dict[str, Any], str]:
    """By flat key, and a remark on the recipe for params.yaml."""
    settings: dict[str, Any] = {"data.evaluation": None} | fitting_settings(model_config)
    settings["recipe"] = None if "preprocess.function" in given else AUTO
    config = build_config(nested(settings := settings | given))
    loader = config.preprocess.loader(fed_ports(model), config.data, model=model)
    loader.looks_for_labels = True
    *_, entries = (
        list_entries(given[key], loader.function is not None, loader.takes_text, role)
        for role, key in SOURCES.items()
        if key in given
    )
    loader.check_recipe(entries[0].kind)
    origin = config.preprocess.auto.origin if loader.is_auto else None
    task = task_name(entries, None, loader)
    # The pipeline does not go by the folders that happen to lie beside the pictures.
    loader.looks_for_labels = False
    if task != task_name(entries, None, loader):
        settings["preprocess.task"] = task
    if task != DEFAULT or origin:
        log.info("The task is %s, with recipe %s.", task, settings["recipe"])
    return settings, f"from {origin}" if origin else ""
