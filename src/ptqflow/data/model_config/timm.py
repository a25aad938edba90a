"""The evaluation transform that timm builds from its config.json."""

import math
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.images import cannot_follow, fixed_size, image_input

MODES = {"center": "crop", "squash": "squash"}
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
DEFAULTS = {
    "input_size": [3, 224, 224],
    "test_input_size": None,
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "test_crop_pct": None,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
NOT_ABOUT_PIXELS = """url file state_dict hf_hub hf_hub_id hf_hub_filename source architecture tag
tags custom_load min_input_size fixed_input_size num_classes num_features global_pool label_offset
labels label_names label_descriptions pool_size test_pool_size first_conv classifier license
description origin_url paper_name paper_ids notes""".split()


def recipe_fields(model_config: ModelConfig) -> dict[str, Any] | None:
    if not image_input(model_config):
        return None
    given = model_config.config.get("pretrained_cfg")
    # Older files have the keys at their top.
    if not given and {"input_size", "mean", "std"} <= model_config.config.keys():
        given = model_config.config
    if not given:
        return None
    config: dict[str, Any] = DEFAULTS | {key: value for key, value in given.items() if value}
    for key, value in given.items():
        if value is not None and key not in (*DEFAULTS, *NOT_ABOUT_PIXELS):
            raise cannot_follow(key, value)
    for key, valid in ("crop_mode", MODES), ("interpolation", FILTERS):
        if config[key] not in valid:
            raise cannot_follow(key, config[key])
    (channels, *trained), share = config["input_size"], config["crop_pct"]
    if channels not in (1, 3):
        raise cannot_follow("input_size", config["input_size"])
    size = fixed_size(model_config) or trained
    if size != trained and [channels, *size] == config["test_input_size"]:
        share = config["test_crop_pct"] or share
    scaled = [math.floor(side / share) for side in size]
    is_share = size[0] == size[1] <= scaled[0]
    crop = {"crop_fraction": size[0] / scaled[0]} if is_share else {"resize_to": scaled}
    return crop | {
        "resize": MODES[config["crop_mode"]],
        "default_size": size,
        "size_rounding": "torchvision",
        "pad_value": None if is_share else 0,
        "interpolation": config["interpolation"],
        "color": "grey" if channels == 1 else "rgb",
        "mean": config["mean"],
        "std": config["std"],
    }
