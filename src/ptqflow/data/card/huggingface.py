"""What the processors and model classes of Hugging Face's transformers do, from their files."""

import re
from typing import Any

import numpy as np

from ptqflow.data.card.card import Card

PROCESSOR = "preprocessor_config.json"
# By the end of a model's class name.
TASKS = {
    "ForImageClassification(WithTeacher)?": "classification",
    "For(Sequence|Audio)Classification": "classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "ForDepthEstimation": "depth",
    "ForImageSuperResolution": "picture",
    "ForCausalLM|LMHeadModel": "language",
    "ForCTC": "speech",
}
FEATURES = re.compile(r".*(hidden_state|embed|pooler).*")
# These have a last class for "no object". DETR's other relatives score each class on its own.
SOFTMAX_DETECTORS = ("detr", "yolos", "table-transformer")
# By Pillow's number.
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}

HALVES = {"image_mean": 0.5, "image_std": 0.5}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# `short_side` is ours: one number for `size` is the shorter side, and not a square.
CROPPING = {"resample": 3, "do_center_crop": True, "short_side": True, "crop_size": 224}
DETR = IMAGENET | {"short_side": True, "size": 800, "max_size": 1333}
# What each processor takes for the keys that its file leaves out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": HALVES | {"size": 224},
    "deit": HALVES | CROPPING | {"size": 256, "short_side": False},
    "beit": HALVES | {"resample": 3, "size": 224},
    "bit": CLIP | CROPPING | {"size": 224},
    "clip": CLIP | CROPPING | {"size": 224},
    "siglip": HALVES | {"resample": 3, "size": 224},
    "convnext": HALVES | {"resample": 3, "short_side": True, "size": 384, "crop_pct": 0.875},
    "poolformer": IMAGENET | CROPPING | {"size": 224, "crop_pct": 0.9},
    "levit": IMAGENET | CROPPING | {"size": 224, "crop_pct": 0.875},
    "mobilenetv1": HALVES | CROPPING | {"resample": 2, "size": 256},
    "mobilenetv2": HALVES | CROPPING | {"resample": 2, "size": 256},
    "mobilevit": CROPPING | {"do_normalize": False, "do_flip_channel_order": True},
    "efficientnet": HALVES | {"resample": 3, "size": 346, "include_top": True},
    "segformer": IMAGENET | {"size": 512},
    "dpt": HALVES | {"resample": 3, "size": 384},
    "glpn": {"do_normalize": False, "size_divisor": 32},
    "swin2sr": {"do_normalize": False, "do_resize": False},
    "detr": DETR,
    "yolos": DETR,
    "deformabledetr": DETR,
    "conditionaldetr": DETR,
    "rtdetr": {"do_normalize": False, "size": 640},
}
# For a file that does not name its processor, by the model's type.
PROCESSORS = dict.fromkeys(("swin", "swinv2"), "vit")
PROCESSORS |= dict.fromkeys(("resnet", "regnet", "cvt", "convnextv2"), "convnext")
PROCESSORS |= {"dinov2": "bit", "focalnet": "bit", "upernet": "segformer", "depthanything": "dpt"}
# From this side on, ConvNeXt's processor stretches.
CONVNEXT_STRETCHES = 384


def task_of(card: Card) -> str | None:
    """A model may be exported without the head that its config names."""
    if card.outputs and all(FEATURES.fullmatch(port.name) for port in card.outputs):
        return "embedding"
    found = (task for ending, task in TASKS.items() if re.search(f"({ending})$", class_of(card)))
    return next(found, None)


def class_of(card: Card) -> str:
    architectures = card.config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def reduces_labels(card: Card) -> bool:
    """Whether its masks count from 1, with 0 for no class, as those of ADE20K do."""
    return any(map(card.read(PROCESSOR).get, ("do_reduce_labels", "reduce_labels")))


def text_fields(card: Card) -> dict[str, Any] | None:
    return {"task": task_of(card)} if card.find("tokenizer.json") else None


def recipe_fields(card: Card) -> dict[str, Any] | None:
    if not (given := card.read(PROCESSOR)):
        return None
    task = task_of(card)
    if "sampling_rate" in given:
        return {"task": task} | sound_fields(card)
    family = _family(given, card)
    config = DEFAULTS.get(family, {}) | {k: v for k, v in given.items() if v is not None}
    fields = _geometry(config, family, card) | _scaling(config)
    if task != "detection":
        return fields | {"task": task}
    is_softmax = card.config.get("model_type") in SOFTMAX_DETECTORS
    return fields | {"decoder": "detr" if is_softmax else "rtdetr"}


def sound_fields(card: Card) -> dict[str, Any]:
    config = card.read(PROCESSOR)
    standardize = config.get("do_normalize", True) if "sampling_rate" in config else None
    return {"sample_rate": config.get("sampling_rate"), "standardize": standardize}


def _family(given: dict[str, Any], card: Card) -> str:
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    name = str(named or card.config.get("model_type", "")).lower()
    name = re.sub(r"imageprocessor.*|featureextractor|[_-]", "", name)
    return PROCESSORS.get(name, name)


def _geometry(config: dict[str, Any], family: str, card: Card) -> dict[str, Any]:
    fields = {"interpolation": FILTERS[config.get("resample", 2)], "size_rounding": "down"}
    is_fixed = bool(card.inputs) and card.inputs[0].is_fixed
    if not config.get("do_resize", True) or "size" not in config:
        multiple = config.get("size_divisor", 1) if config.get("do_resize", True) else 1
        return fields if is_fixed else fields | {"resize": "none", "multiple_of": multiple}
    size, is_short = _sides(config["size"], config.get("short_side", False))
    crop = _sides(config["crop_size"], False)[0] if config.get("do_center_crop") else None
    if family == "convnext":
        crop, is_short = (size, True) if size[0] < CONVNEXT_STRETCHES else (None, False)
    if crop:
        whole = int(size[0] / config.get("crop_pct", 1))
        cut = {"default_size": crop, "crop_fraction": crop[0] / whole}
        return fields | cut | {"resize": "crop" if is_short else "squash"}
    if is_short and not is_fixed:
        longest = config["size"].get("longest_edge") if isinstance(config["size"], dict) else None
        limits = [size[0], longest or config.get("max_size") or 2**16]
        return fields | {"resize": "fit", "default_size": limits}
    if config.get("keep_aspect_ratio") and not is_fixed:
        fields |= {"resize": "closest", "multiple_of": config.get("ensure_multiple_of", 1)}
        fields["size_rounding"] = "nearest"
    return fields | {"default_size": size}


def _sides(size: Any, is_short: bool) -> tuple[list[int], bool]:
    """Height and width, and whether they stand for the shorter side."""
    if not isinstance(size, dict):
        return list(np.broadcast_to(size, 2).tolist()), is_short
    if size.get("shortest_edge"):
        return [size["shortest_edge"]] * 2, True
    return [size["height"], size["width"]], False


def _scaling(config: dict[str, Any]) -> dict[str, Any]:
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = np.zeros(1), np.ones(1)
    if config.get("do_normalize", True):
        mean, std = (np.atleast_1d(config[key]) for key in ("image_mean", "image_std"))
    # EfficientNet's processor may shift by one, and divide by the std a second time.
    mean = mean + bool(config.get("rescale_offset"))
    std = std * config["image_std"] if config.get("include_top") else std
    is_bgr = config.get("do_flip_channel_order") or config.get("do_flip_channels")
    is_grey = isinstance(config.get("image_mean"), list) and len(config["image_mean"]) == 1
    return {
        "color": "bgr" if is_bgr else "grey" if is_grey else "rgb",
        "divisor": round(1 / factor, 6),
        "mean": mean.tolist(),
        "std": std.tolist(),
    }
