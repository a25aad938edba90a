"""Build the recipe that reproduces an image processor of transformers: resize, crop, scale, pad."""

import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.model_config.config import NAME_A_RECIPE, ModelConfig, unsupported
from ptqflow.data.model_config.huggingface import image_settings, task_of
from ptqflow.data.model_config.processor_classes import DEFAULTS, LEFTOVERS, MODEL_TYPES, PLAIN

Fields = dict[str, Any]

# These detectors use a softmax whose last class is "no object". Other DETR models use a sigmoid.
SOFTMAX_DETECTORS = ("detr", "yolos", "table-transformer")
# The keys are Pillow's filter numbers.
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
WITHOUT_ANTIALIAS = ("depthpro", "rfdetr")
# From this size up, ConvNeXt's processor stretches instead of cropping.
CONVNEXT_STRETCHES = 384
# LeViT's and YOLOS's processors hard-code these values, so no config file has them.
LEVIT_ZOOM = 256 / 224
YOLOS_MULTIPLE = 16
# A limit on the long side that no image reaches, for processors that set only the short side.
NO_LONGEST_EDGE = 2**16
# These keys do not affect the pixels, so they are accepted and ignored.
NOT_ABOUT_PIXELS = """image_processor_type feature_extractor_type processor_class _processor_class
_valid_processor_keys transformers_version device disable_grouping return_tensors image_seq_length
data_format input_data_format do_reduce_labels reduce_labels ignore_index num_labels format
do_convert_annotations return_segmentation_masks mask_size mask_pad_size id2label label2id
_name_or_path _commit_hash _from_auto""".split()
# The class in transformers.js's config files. They list every step, so this class has no defaults.
GENERIC_CLASS = "ImageFeatureExtractor"
# Maps a setting to the switch that turns it on. While the switch is off, the setting is ignored.
SWITCHES = {
    "image_mean": "do_normalize",
    "image_std": "do_normalize",
    "crop_size": "do_center_crop",
    "pad_size": "do_pad",
}
# A file that names no class has no defaults, and must set these keys.
REQUIRED = ("do_resize", "resample", "do_rescale", "do_normalize")

_unsupported = functools.partial(unsupported, "image processor config", cure=NAME_A_RECIPE)


class Undecided(NamedTuple):
    """Stands for a recipe field that the config files leave open, so the user must set it."""

    reason: str


def recipe_fields(config: ModelConfig) -> Fields | None:
    if not config.image_input:
        return None
    stated = {key: value for key, value in image_settings(config).items() if value is not None}
    if not stated or stated.keys() & {"sampling_rate", "feature_size"}:
        return None
    if (family := _family(stated, config)) == "timmwrapper":
        return None  # This class follows timm's config.json, which the next reader handles.
    settings = _with_defaults(stated, family)
    fields = _geometry(settings, family, config) | _scaling(settings, config)
    if (task := task_of(config)) != "detection":
        return fields | {"task": task}
    is_softmax = config.json.get("model_type") in SOFTMAX_DETECTORS
    return fields | {"decoder": "detr" if is_softmax else "rtdetr"}


def _family(stated: Fields, config: ModelConfig) -> str:
    """Return the processor class's key in DEFAULTS, or an empty string if there is no class."""
    for source in stated, config.json:
        for key in "image_processor_type", "feature_extractor_type", "model_type":
            if not (name := source.get(key)):
                continue
            by_type = (family for family, types in MODEL_TYPES.items() if name in types.split())
            ending = r"(imageprocessor(fast|pil)?|featureextractor)$|[_-]"
            family = next(by_type, re.sub(ending, "", str(name).lower()))
            if family in (*DEFAULTS, "timmwrapper"):
                return family
            # With all REQUIRED keys set, no defaults are needed, so an unknown model type is fine.
            if name == GENERIC_CLASS or (key == "model_type" and stated.keys() >= set(REQUIRED)):
                return ""
            raise _unsupported(key, name)
    return ""


def _with_defaults(stated: Fields, family: str) -> Fields:
    """Add the class's defaults to the file's settings. Refuse keys that the class does not read."""
    if not family and (absent := [key for key in REQUIRED if key not in stated]):
        raise KeyError(f"image_processor_type, or else {', '.join(absent)}")
    defaults = DEFAULTS.get(family) or PLAIN | {"image_mean": None, "image_std": None}
    stated = {key: value for key, value in stated.items() if key not in LEFTOVERS.get(family, ())}
    # Translate the keys' older names.
    if family in ("maskformer", "mask2former") and "size_divisibility" in stated:
        stated.setdefault("size_divisor", stated.pop("size_divisibility"))
    if family == "swin2sr" and "pad_size" in stated:
        stated.setdefault("size_divisor", stated.pop("pad_size"))
    if "max_size" in defaults and "pad_and_return_pixel_mask" in stated:
        stated.setdefault("do_pad", stated.pop("pad_and_return_pixel_mask"))
    if "max_size" in stated and "size" not in stated:
        raise _unsupported("max_size", stated["max_size"], when="with no size")
    settings = defaults | stated
    for key, value in stated.items():
        if isinstance(defaults.get(key), bool) and not isinstance(value, bool):
            raise _unsupported(key, value)
        is_off = not settings.get(SWITCHES[key]) if key in SWITCHES else False
        is_off = is_off or (key.startswith(("do_", "use_")) and value is False)
        if not (key in defaults or key in NOT_ABOUT_PIXELS or is_off):
            raise _unsupported(key, value)
    return {key: value for key, value in settings.items() if value is not None}


def _geometry(settings: Fields, family: str, config: ModelConfig) -> Fields:
    if (resample := settings.get("resample", 2)) not in list(FILTERS):
        raise _unsupported("resample", resample)
    fields = _resizing(settings, family) if settings.get("do_resize") else {"resize": "none"}
    if settings.get("do_center_crop") or "crop" in fields:
        fields = _cropped(fields, settings, config)
    elif fields["resize"] == "crop":
        fields = {"resize": "fit", "default_size": [fields["default_size"][0], NO_LONGEST_EDGE]}
    if settings.get("do_pad"):
        fields = _padded(fields, settings, family, config)
    is_free = fields["resize"] in ("fit", "within", "closest") and "resize_to" not in fields
    if is_free and config.fixed_size:
        key = "keep_aspect_ratio" if fields["resize"] == "closest" else "size"
        reason = f"its {key} keeps each image's proportions, but the model takes one size"
        fields = {"resize": Undecided(reason)}
    filtering = {"interpolation": FILTERS[resample], "antialias": family not in WITHOUT_ANTIALIAS}
    return {"size_rounding": "transformers"} | fields | filtering


def _resizing(settings: Fields, family: str) -> Fields:
    """Translate the resize step. Here "crop" only scales the shorter side; `_cropped` crops."""
    if family == "glpn":
        return {"resize": "none", "multiple_of": settings["size_divisor"]}
    size = _size(settings, family)
    step = 1 if family == "dpt" else settings.get("size_divisor") or 1
    if size.keys() == {"height", "width"} and family not in ("convnext", "sam", "textnet"):
        return _to_both_sides([size["height"], size["width"]], settings, family, step)
    rounding = {"multiple_of": step, "size_rounding": "transformers_up"} if step > 1 else {}
    if size.keys() == {"shortest_edge"} and family not in ("dpt", "sam"):
        side = size["shortest_edge"]
        if family == "convnext" and side >= CONVNEXT_STRETCHES:
            return {"resize": "stretch", "default_size": [side] * 2}
        if rounding:
            return {"resize": "fit", "default_size": [side, NO_LONGEST_EDGE]} | rounding
        scaled = int(side * LEVIT_ZOOM if family == "levit" else side / settings.get("crop_pct", 1))
        # ConvNeXt's processor always crops, even if do_center_crop is false.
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
    raise _unsupported("size", settings["size"])


def _to_both_sides(sides: list[int], settings: Fields, family: str, step: int) -> Fields:
    if family == "poolformer":
        sides = [int(side / settings["crop_pct"]) for side in sides]
        return {"resize": "crop" if sides[0] == sides[1] else "stretch", "default_size": sides}
    multiple = settings.get("ensure_multiple_of", 1)
    if settings.get("keep_aspect_ratio"):
        rounding = {"multiple_of": multiple, "size_rounding": "nearest"}
        return {"resize": "closest", "default_size": sides} | rounding
    sides = [math.ceil(round(side / multiple) * multiple / step) * step for side in sides]
    return {"resize": "stretch", "default_size": sides}


def _cropped(fields: Fields, settings: Fields, config: ModelConfig) -> Fields:
    if fields["resize"] not in ("crop", "stretch"):
        raise _unsupported("do_center_crop", True, when="with this kind of resizing")
    crop, scaled = fields.get("crop") or _sides(settings, "crop_size"), fields["default_size"]
    resize = "crop" if fields["resize"] == "crop" else "squash"
    if crop[0] == crop[1] <= scaled[0] == scaled[1]:
        # Use a crop fraction, which still holds if the model was exported at another size.
        return {"resize": resize, "default_size": crop, "crop_fraction": crop[0] / scaled[0]}
    _check_size(config, crop, "crop_size", settings)
    return {"resize": resize, "default_size": crop, "resize_to": scaled, "pad_value": 0}


def _padded(fields: Fields, settings: Fields, family: str, config: ModelConfig) -> Fields:
    """Translate the pad step. Padding with 0 after normalizing equals padding with the mean."""
    multiple = settings.get("size_divisor", 1)
    if family == "swin2sr":
        return fields | {"pad_multiple": multiple, "pad_at": "top_left", "pad_value": "mirror"}
    if family == "dpt":
        sides = fields.get("default_size", ())
        if fields["resize"] in ("squash", "stretch") and not any(s % multiple for s in sides):
            return fields
        if fields["resize"] == "squash" or (fields["resize"] == "stretch" and config.fixed_size):
            when = "for one size that is no multiple of it"
            raise _unsupported("size_divisor", multiple, when=when)
        return fields | {"pad_multiple": multiple, "pad_value": "mean"}
    if "pad_size" not in settings:
        # The processor pads to a batch's largest image, so a single image is unchanged.
        return fields
    canvas, stated = _sides(settings, "pad_size"), settings["pad_size"]
    if fields["resize"] in ("crop", "squash", "stretch") and fields["default_size"] == canvas:
        return fields
    if fields["resize"] not in ("stretch", "fit", "within"):
        raise _unsupported("pad_size", stated, when="after a crop, or with no resizing")
    if any(port.name == "pixel_mask" for port in config.inputs):
        raise _unsupported("pad_size", stated, when="for a model that takes a pixel_mask")
    _check_size(config, canvas, "pad_size", settings)
    placed = {"resize_to": fields["default_size"], "default_size": canvas}
    return fields | placed | {"pad_at": "top_left", "pad_value": "mean"}


def _check_size(config: ModelConfig, size: list[int], key: str, settings: Fields) -> None:
    if config.fixed_size not in (None, size):
        raise _unsupported(key, settings[key], when=f"for input {config.image_input}")


def _size(settings: Fields, family: str) -> dict[str, int]:
    size, is_detector = settings["size"], "max_size" in DEFAULTS.get(family, ())
    if isinstance(size, int) and (is_detector or not settings["default_to_square"]):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    if isinstance(size, dict):
        return {key: side for key, side in size.items() if side is not None}
    return dict(zip(("height", "width"), _sides(settings, "size"), strict=True))


def _sides(settings: Fields, key: str) -> list[int]:
    sides = settings[key]
    if isinstance(sides, dict):
        sides = [sides.get("height"), sides.get("width")]
    sides = sides if isinstance(sides, list) else [sides] * 2
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise _unsupported(key, settings[key])
    return list(sides)


def _scaling(settings: Fields, config: ModelConfig) -> Fields:
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1
    mean, std = np.zeros(1), np.ones(1)
    if settings.get("do_normalize"):
        mean, std = (np.atleast_1d(settings[key]) for key in ("image_mean", "image_std"))
    # EfficientNet's processor subtracts 1 with rescale_offset, and divides by the std a second time
    # with include_top. Both fold into the mean and the std.
    mean = mean + bool(settings.get("rescale_offset") and settings["do_rescale"])
    std = std * settings["image_std"] if settings.get("include_top") else std
    one_mean = isinstance(settings.get("image_mean"), list) and len(settings["image_mean"]) == 1
    channels = config.fixed_channels or config.json.get("num_channels", 1 if one_mean else 3)
    if channels not in (1, 3):
        raise _unsupported("num_channels", channels)
    is_bgr = settings.get("do_flip_channel_order")
    color = "grey" if channels == 1 else "bgr" if is_bgr else "rgb"
    fields = {"divisor": round(1 / factor, 6), "mean": mean.tolist(), "std": std.tolist()}
    return fields | {"color": color, "background": "white" if settings["do_convert_rgb"] else None}
