"""The recipe that does what an image processor of transformers does: resize, crop, scale, pad."""

import math
import re
from typing import Any

import numpy as np

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.huggingface import image_settings, task_of
from ptqflow.data.model_config.images import Undecided, cannot_follow, fixed_size, image_input
from ptqflow.data.model_config.processor_classes import DEFAULTS, LEFTOVERS, MODEL_TYPES, PLAIN

Fields = dict[str, Any]

# These have a last class for "no object". DETR's other relatives score each class on its own.
SOFTMAX_DETECTORS = ("detr", "yolos", "table-transformer")
# By Pillow's number.
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
WITHOUT_ANTIALIAS = ("depthpro", "rfdetr")
# From this side on, ConvNeXt's processor stretches.
CONVNEXT_STRETCHES = 384
# Fixed in the code of these two processors, and stated in no config.
LEVIT_ZOOM = 256 / 224
YOLOS_MULTIPLE = 16
# Stands for no limit, where a processor sets only the short side.
NO_LONGEST_EDGE = 2**16
# Keys about labels, texts, devices or the file itself.
NOT_ABOUT_PIXELS = """image_processor_type feature_extractor_type processor_class _processor_class
_valid_processor_keys transformers_version device disable_grouping return_tensors image_seq_length
data_format input_data_format do_reduce_labels reduce_labels ignore_index num_labels format
do_convert_annotations return_segmentation_masks mask_size mask_pad_size id2label label2id
_name_or_path _commit_hash _from_auto""".split()
# transformers.js has this class for files that state every step.
GENERIC_CLASS = "ImageFeatureExtractor"
# Each of these does nothing unless its switch is on.
SWITCHES = {
    "image_mean": "do_normalize",
    "image_std": "do_normalize",
    "crop_size": "do_center_crop",
    "pad_size": "do_pad",
}
# With no class to give defaults, a file must have these.
REQUIRED = ("do_resize", "resample", "do_rescale", "do_normalize")


def recipe_fields(model_config: ModelConfig) -> Fields | None:
    if not image_input(model_config):
        return None
    given = {key: value for key, value in image_settings(model_config).items() if value is not None}
    if not given or given.keys() & {"sampling_rate", "feature_size"}:
        return None
    if (family := _family(given, model_config)) == "timmwrapper":
        return None  # It does as timm's config.json says.
    config = _completed(given, family)
    fields = _geometry(config, family, model_config) | _scaling(config, model_config)
    if (task := task_of(model_config)) != "detection":
        return fields | {"task": task}
    is_softmax = model_config.config.get("model_type") in SOFTMAX_DETECTORS
    return fields | {"decoder": "detr" if is_softmax else "rtdetr"}


def _family(given: Fields, model_config: ModelConfig) -> str:
    """The class's key in DEFAULTS. It is empty if the file has no class to give defaults."""
    for source in given, model_config.config:
        for key in "image_processor_type", "feature_extractor_type", "model_type":
            if not (name := source.get(key)):
                continue
            shared = (own for own, types in MODEL_TYPES.items() if name in types.split())
            ending = r"(imageprocessor(fast|pil)?|featureextractor)$|[_-]"
            family = next(shared, re.sub(ending, "", str(name).lower()))
            if family in (*DEFAULTS, "timmwrapper"):
                return family
            # transformers names the class in every file that it saves with all of these keys.
            if name == GENERIC_CLASS or (key == "model_type" and given.keys() >= set(REQUIRED)):
                return ""
            raise cannot_follow(key, name)
    return ""


def _completed(given: Fields, family: str) -> Fields:
    """With the class's defaults. A key that the class does not read is refused."""
    if not family and (absent := [key for key in REQUIRED if key not in given]):
        raise KeyError(f"image_processor_type, or else {', '.join(absent)}")
    defaults = DEFAULTS.get(family) or PLAIN | {"image_mean": None, "image_std": None}
    given = {key: value for key, value in given.items() if key not in LEFTOVERS.get(family, ())}
    # Older names.
    if family in ("maskformer", "mask2former") and "size_divisibility" in given:
        given.setdefault("size_divisor", given.pop("size_divisibility"))
    if family == "swin2sr" and "pad_size" in given:
        given.setdefault("size_divisor", given.pop("pad_size"))
    if "max_size" in defaults and "pad_and_return_pixel_mask" in given:
        given.setdefault("do_pad", given.pop("pad_and_return_pixel_mask"))
    if "max_size" in given and "size" not in given:
        raise cannot_follow("max_size", given["max_size"], "with no size")
    config = defaults | given
    for key, value in given.items():
        if isinstance(defaults.get(key), bool) and not isinstance(value, bool):
            raise cannot_follow(key, value)
        is_off = not config.get(SWITCHES[key]) if key in SWITCHES else False
        is_off = is_off or (key.startswith(("do_", "use_")) and value is False)
        if not (key in defaults or key in NOT_ABOUT_PIXELS or is_off):
            raise cannot_follow(key, value)
    return {key: value for key, value in config.items() if value is not None}


def _geometry(config: Fields, family: str, model_config: ModelConfig) -> Fields:
    if (resample := config.get("resample", 2)) not in list(FILTERS):
        raise cannot_follow("resample", resample)
    fields = _resizing(config, family) if config.get("do_resize") else {"resize": "none"}
    if config.get("do_center_crop") or "crop" in fields:
        fields = _cropped(fields, config, model_config)
    elif fields["resize"] == "crop":
        fields = {"resize": "fit", "default_size": [fields["default_size"][0], NO_LONGEST_EDGE]}
    if config.get("do_pad"):
        fields = _padded(fields, config, family, model_config)
    is_free = fields["resize"] in ("fit", "within", "closest") and "resize_to" not in fields
    if is_free and fixed_size(model_config):
        key = "keep_aspect_ratio" if fields["resize"] == "closest" else "size"
        reason = f"its {key} keeps each picture's proportions, but the model takes one size"
        fields = {"resize": Undecided(reason)}
    filtering = {"interpolation": FILTERS[resample], "antialias": family not in WITHOUT_ANTIALIAS}
    return {"size_rounding": "transformers"} | fields | filtering


def _resizing(config: Fields, family: str) -> Fields:
    """`crop` stands for scaling the shorter side, and the key `crop` for the class's own crop."""
    if family == "glpn":
        return {"resize": "none", "multiple_of": config["size_divisor"]}
    size = _size(config, family)
    step = 1 if family == "dpt" else config.get("size_divisor") or 1
    if size.keys() == {"height", "width"} and family not in ("convnext", "sam", "textnet"):
        return _to_both_sides([size["height"], size["width"]], config, family, step)
    rounding = {"multiple_of": step, "size_rounding": "transformers_up"} if step > 1 else {}
    if size.keys() == {"shortest_edge"} and family not in ("dpt", "sam"):
        side = size["shortest_edge"]
        if family == "convnext" and side >= CONVNEXT_STRETCHES:
            return {"resize": "stretch", "default_size": [side] * 2}
        if rounding:
            return {"resize": "fit", "default_size": [side, NO_LONGEST_EDGE]} | rounding
        scaled = int(side * LEVIT_ZOOM if family == "levit" else side / config.get("crop_pct", 1))
        crop = {"crop": [side] * 2} if family == "convnext" else {}
        return {"resize": "crop", "default_size": [scaled] * 2} | crop
    if size.keys() == {"longest_edge"} and family == "sam":
        limits = [size["longest_edge"]] * 2
        return {"resize": "within", "default_size": limits, "size_rounding": "half_up"}
    if family not in ("convnext", "dpt", "levit", "poolformer", "sam", "textnet"):
        if size.keys() == {"shortest_edge", "longest_edge"}:
            limits = [size["shortest_edge"], size["longest_edge"]]
            rounding = {"multiple_of": YOLOS_MULTIPLE} if family == "yolos" else rounding
            return {"resize": "fit", "default_size": limits} | rounding
        if size.keys() == {"max_height", "max_width"}:
            limits = [size["max_height"], size["max_width"]]
            return {"resize": "within", "default_size": limits} | rounding
    raise cannot_follow("size", config["size"])


def _to_both_sides(sides: list[int], config: Fields, family: str, step: int) -> Fields:
    if family == "poolformer":
        sides = [int(side / config["crop_pct"]) for side in sides]
        return {"resize": "crop" if sides[0] == sides[1] else "stretch", "default_size": sides}
    multiple = config.get("ensure_multiple_of", 1)
    if config.get("keep_aspect_ratio"):
        rounding = {"multiple_of": multiple, "size_rounding": "nearest"}
        return {"resize": "closest", "default_size": sides} | rounding
    sides = [math.ceil(round(side / multiple) * multiple / step) * step for side in sides]
    return {"resize": "stretch", "default_size": sides}


def _cropped(fields: Fields, config: Fields, model_config: ModelConfig) -> Fields:
    if fields["resize"] not in ("crop", "stretch"):
        raise cannot_follow("do_center_crop", True, "with this kind of resizing")
    crop, scaled = fields.get("crop") or _sides(config, "crop_size"), fields["default_size"]
    resize = "crop" if fields["resize"] == "crop" else "squash"
    if crop[0] == crop[1] <= scaled[0] == scaled[1]:
        # A share also serves a model that was exported for another size.
        return {"resize": resize, "default_size": crop, "crop_fraction": crop[0] / scaled[0]}
    _check_size(model_config, crop, "crop_size", config)
    return {"resize": resize, "default_size": crop, "resize_to": scaled, "pad_value": 0}


def _padded(fields: Fields, config: Fields, family: str, model_config: ModelConfig) -> Fields:
    """Zeros come after normalizing, so they are pixels of the mean's colour."""
    multiple = config.get("size_divisor", 1)
    if family == "swin2sr":
        return fields | {"pad_multiple": multiple, "pad_at": "top_left", "pad_value": "mirror"}
    if family == "dpt":
        sides = fields.get("default_size", ())
        if fields["resize"] in ("squash", "stretch") and not any(s % multiple for s in sides):
            return fields
        if fields["resize"] == "squash" or (
            fields["resize"] == "stretch" and fixed_size(model_config)
        ):
            raise cannot_follow("size_divisor", multiple, "for one size that is no multiple of it")
        return fields | {"pad_multiple": multiple, "pad_value": "mean"}
    if "pad_size" not in config:
        return fields  # A batch is padded to its largest picture, and one alone is not.
    canvas = _sides(config, "pad_size")
    if fields["resize"] in ("crop", "squash", "stretch") and fields["default_size"] == canvas:
        return fields
    if fields["resize"] not in ("stretch", "fit", "within"):
        raise cannot_follow("pad_size", config["pad_size"], "after a crop, or with no resizing")
    if any(port.name == "pixel_mask" for port in model_config.inputs):
        raise cannot_follow("pad_size", config["pad_size"], "for a model that takes a pixel_mask")
    _check_size(model_config, canvas, "pad_size", config)
    placed = {"resize_to": fields["default_size"], "default_size": canvas}
    return fields | placed | {"pad_at": "top_left", "pad_value": "mean"}


def _check_size(model_config: ModelConfig, size: list[int], key: str, config: Fields) -> None:
    if fixed_size(model_config) not in (None, size):
        raise cannot_follow(key, config[key], f"for input {image_input(model_config)}")


def _size(config: Fields, family: str) -> dict[str, int]:
    size, is_detector = config["size"], "max_size" in DEFAULTS.get(family, ())
    if isinstance(size, int) and (is_detector or not config["default_to_square"]):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if isinstance(size, dict):
        return {key: side for key, side in size.items() if side is not None}
    return dict(zip(("height", "width"), _sides(config, "size"), strict=True))


def _sides(config: Fields, key: str) -> list[int]:
    """Height and width."""
    sides = config[key]
    if isinstance(sides, dict):
        sides = [sides.get("height"), sides.get("width")]
    sides = sides if isinstance(sides, list) else [sides] * 2
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise cannot_follow(key, config[key])
    return list(sides)


def _scaling(config: Fields, model_config: ModelConfig) -> Fields:
    factor = config["rescale_factor"] if config["do_rescale"] else 1
    mean, std = np.zeros(1), np.ones(1)
    if config.get("do_normalize"):
        mean, std = (np.atleast_1d(config[key]) for key in ("image_mean", "image_std"))
    # EfficientNet's processor may shift by one, and divide by the std a second time.
    mean = mean + bool(config.get("rescale_offset") and config["do_rescale"])
    std = std * config["image_std"] if config.get("include_top") else std
    port = image_input(model_config)
    stated = [n for n in (port.shape or ())[-3::2] if n in (1, 3)] if port else []
    one_mean = isinstance(config.get("image_mean"), list) and len(config["image_mean"]) == 1
    channels = (
        stated[0] if stated else model_config.config.get("num_channels", 1 if one_mean else 3)
    )
    if channels not in (1, 3):
        raise cannot_follow("num_channels", channels)
    is_bgr = config.get("do_flip_channel_order")
    return {
        "color": "grey" if channels == 1 else "bgr" if is_bgr else "rgb",
        "background": "white" if config["do_convert_rgb"] else None,
        "divisor": round(1 / factor, 6),
        "mean": mean.tolist(),
        "std": std.tolist(),
    }
