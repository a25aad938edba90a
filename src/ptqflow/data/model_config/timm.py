"""Build the recipe of timm's evaluation transform, from its config.json."""

import functools
import math
from typing import Any

from ptqflow.data.model_config.config import NAME_A_RECIPE, ModelConfig, unsupported

MODES = {"center": "crop", "squash": "squash"}
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
DEFAULTS: dict[str, Any] = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DEFAULTS |= {"crop_pct": 0.875, "test_crop_pct": None, "crop_mode": "center"}
DEFAULTS |= {"input_size": [3, 224, 224], "test_input_size": None, "interpolation": "bicubic"}
NOT_ABOUT_PIXELS = """url file state_dict hf_hub hf_hub_id hf_hub_filename source architecture tag
tags custom_load min_input_size fixed_input_size num_classes num_features global_pool label_offset
labels label_names label_descriptions pool_size test_pool_size first_conv classifier license
description origin_url paper_name paper_ids notes""".split()

_unsupported = functools.partial(unsupported, "config.json", cure=NAME_A_RECIPE)


def recipe_fields(config: ModelConfig) -> dict[str, Any] | None:
    if not config.image_input:
        return None
    # Older files have the keys at the top level.
    is_flat = {"input_size", "mean", "std"} <= config.json.keys()
    stated = config.json.get("pretrained_cfg") or (config.json if is_flat else None)
    if not stated:
        return None
    settings: dict[str, Any] = DEFAULTS | {key: value for key, value in stated.items() if value}
    for key, value in stated.items():
        if value is not None and key not in (*DEFAULTS, *NOT_ABOUT_PIXELS):
            raise _unsupported(key, value)
    for key, valid in ("crop_mode", MODES), ("interpolation", FILTERS):
        if settings[key] not in valid:
            raise _unsupported(key, settings[key])
    (channels, *trained), fraction = settings["input_size"], settings["crop_pct"]
    if channels not in (1, 3):
        raise _unsupported("input_size", settings["input_size"])
    size = config.fixed_size or trained
    if size != trained and [channels, *size] == settings["test_input_size"]:
        fraction = settings["test_crop_pct"] or fraction
    scaled = [math.floor(side / fraction) for side in size]
    if size[0] == size[1] <= scaled[0]:
        crop: dict[str, Any] = {"crop_fraction": size[0] / scaled[0]}
    else:
        crop = {"resize_to": scaled, "pad_value": 0}
    resize = {"resize": MODES[settings["crop_mode"]], "default_size": size}
    copied = {key: settings[key] for key in ("interpolation", "mean", "std")}
    color = "grey" if channels == 1 else "rgb"
    return crop | resize | copied | {"size_rounding": "torchvision", "color": color}
