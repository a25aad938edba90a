"""The evaluation transform that timm builds from its config.json."""

import math
from typing import Any

from ptqflow.data.card.card import Card

MODES = {"center": "crop", "squash": "squash"}


def recipe_fields(card: Card) -> dict[str, Any] | None:
    # Older files have the keys at their top.
    config = card.config.get("pretrained_cfg") or card.config
    if not {"input_size", "mean", "std"} <= config.keys():
        return None
    if (mode := config.get("crop_mode") or "center") not in MODES:
        raise ValueError(f"its crop_mode is {mode}")
    shape, share = config["input_size"], config.get("crop_pct") or 0.875
    stated = next((list(port.shape[-3:]) for port in card.inputs if port.shape), None)
    if stated == config.get("test_input_size"):
        shape, share = stated, config.get("test_crop_pct") or share
    side = stated[1] if stated and stated[0] == shape[0] and type(stated[1]) is int else shape[1]
    return {
        "resize": MODES[mode],
        "default_size": shape[1:],
        "crop_fraction": side / math.floor(side / share),
        "size_rounding": "torchvision",
        "interpolation": config.get("interpolation", "bicubic"),
        "color": "grey" if shape[0] == 1 else "rgb",
        "mean": config["mean"],
        "std": config["std"],
    }
