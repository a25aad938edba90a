"""The preprocessing and the outputs of a model that Ultralytics exported."""

import re
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.images import cannot_follow, fixed_size

DETECTING = ("detect", "segment", "pose")
# The turned boxes of `obb` are not scored.
TASKS = {"classify": "classification", "semantic": "segmentation", "depth": "depth", "obb": None}
ROW_OF_FINAL_BOXES = 6
# Ultralytics writes no such key. Other tools share the metadata, so not every key is refused.
ABOUT_PIXELS = re.compile(
    r"mean|std|norm|scale|crop|resize|pad|letterbox|interp|rgb|bgr|colou?r|transform|preprocess",
    re.IGNORECASE,
)


def recipe_fields(model_config: ModelConfig) -> dict[str, Any] | None:
    task, size = model_config.metadata("task"), model_config.metadata("imgsz")
    # The YOLOv5 repository writes only these two.
    is_yolov5 = task is None and model_config.metadata("stride") and model_config.metadata("names")
    is_yolov5 = is_yolov5 and len(model_config.outputs[0].shape or "???") == 3
    if not (task and size) and not is_yolov5:
        return None
    if not is_yolov5 and task not in (*DETECTING, *TASKS):
        raise cannot_follow("task", task)
    if (channels := model_config.metadata("channels")) not in (None, 1, 3):
        raise cannot_follow("channels", channels)
    if key := next(filter(ABOUT_PIXELS.search, model_config.metadata_keys), None):
        raise cannot_follow(key, model_config.metadata(key))
    size = fixed_size(model_config) or size or 640
    fields = {
        "default_size": size,
        "color": "grey" if channels == 1 else "rgb",
        "task": TASKS.get(task),
    }
    if task == "classify":
        is_square = isinstance(size, int) or size[0] == size[-1]
        resize = "crop" if is_square else "stretch"
        return fields | {"resize": resize, "size_rounding": "torchvision"}
    fields |= {"resize": "letterbox", "size_rounding": "nearest", "antialias": False}
    if is_yolov5:
        # YOLOv9's repository, a fork, writes the same keys for YOLOv8's layout.
        shape, count = model_config.outputs[0].shape or "???", len(model_config.metadata("names"))
        is_yolov9 = shape[1] == 4 + count and shape[2] != 5 + count
        return fields | {"decoder": "yolov8" if is_yolov9 else "yolov5"}
    if task not in DETECTING:
        return fields | {"resize": "stretch"} if task == "depth" else fields
    if task == "detect" and _is_rtdetr(model_config):
        return fields | {"resize": "stretch", "decoder": "rtdetr"}
    return fields | {"decoder": "end2end" if _gives_final_boxes(model_config) else "yolov8"}


def _is_rtdetr(model_config: ModelConfig) -> bool:
    """By the head, or in older exports by the output's layout, and last by the model's name."""
    if head := model_config.metadata("head"):
        return bool(head == "RTDETRDecoder")
    shape, row = model_config.outputs[0].shape or (), 4 + len(model_config.metadata("names") or ())
    if len(shape) == 3 and shape[2] != ROW_OF_FINAL_BOXES and shape[1:].count(row) == 1:
        return shape[2] == row
    # The description goes on with the path of the training data.
    name = str(model_config.metadata("description")).partition(" trained on")[0]
    return "rtdetr" in name.lower().replace("-", "")


def _gives_final_boxes(model_config: ModelConfig) -> bool:
    """Exports of YOLOv10 are older than the key `end2end`."""
    arguments, shape = model_config.metadata("args"), model_config.outputs[0].shape or ()
    has_nms = isinstance(arguments, dict) and arguments.get("nms")
    return bool(model_config.metadata("end2end") or has_nms or shape[-1:] == (ROW_OF_FINAL_BOXES,))
