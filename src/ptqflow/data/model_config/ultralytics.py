"""Build the recipe of a model that Ultralytics exported, from its ONNX metadata."""

import functools
import re
from typing import Any

from ptqflow.data.model_config.config import NAME_A_RECIPE, ModelConfig, unsupported

DETECTING = ("detect", "segment", "pose")
# Maps Ultralytics' other tasks to ptqflow's. `obb` has none, since rotated boxes are not scored.
TASKS = {"classify": "classification", "semantic": "segmentation", "depth": "depth", "obb": None}
# After non-maximum suppression, a box has six values: two corners, a score and a class.
FINAL_BOX_VALUES = 6
# A metadata key with such a word is refused, since the model may need other preprocessing.
ABOUT_PIXELS = re.compile(
    r"(?i)mean|std|norm|scale|crop|resize|pad|letterbox|interp|rgb|bgr|colou?r|transform|preprocess"
)

_unsupported = functools.partial(unsupported, "metadata", cure=NAME_A_RECIPE)


def recipe_fields(config: ModelConfig) -> dict[str, Any] | None:
    task, size = config.metadata("task"), config.metadata("imgsz")
    # The YOLOv5 repository writes only `stride` and `names`.
    is_yolov5 = task is None and config.metadata("stride") and config.metadata("names")
    is_yolov5 = is_yolov5 and len(config.outputs[0].shape or "???") == 3
    if not (task and size) and not is_yolov5:
        return None
    if not is_yolov5 and task not in (*DETECTING, *TASKS):
        raise _unsupported("task", task)
    if (channels := config.metadata("channels")) not in (None, 1, 3):
        raise _unsupported("channels", channels)
    if key := next(filter(ABOUT_PIXELS.search, config.metadata_keys), None):
        raise _unsupported(key, config.metadata(key))
    size = config.fixed_size or size or 640
    color = "grey" if channels == 1 else "rgb"
    fields = {"default_size": size, "color": color, "task": TASKS.get(task)}
    if task == "classify":
        is_square = isinstance(size, int) or size[0] == size[-1]
        resize = "crop" if is_square else "stretch"
        return fields | {"resize": resize, "size_rounding": "torchvision"}
    fields |= {"resize": "letterbox", "size_rounding": "nearest", "antialias": False}
    if is_yolov5:
        # YOLOv9 writes the same metadata as YOLOv5, but lays out its output as YOLOv8 does.
        shape, count = config.outputs[0].shape or "???", len(config.metadata("names"))
        is_yolov9 = shape[1] == 4 + count and shape[2] != 5 + count
        return fields | {"decoder": "yolov8" if is_yolov9 else "yolov5"}
    if task not in DETECTING:
        return fields | {"resize": "stretch"} if task == "depth" else fields
    if task == "detect" and _is_rtdetr(config):
        return fields | {"resize": "stretch", "decoder": "rtdetr"}
    return fields | {"decoder": "end2end" if _gives_final_boxes(config) else "yolov8"}


def _is_rtdetr(config: ModelConfig) -> bool:
    """Recognize RT-DETR by its head, or in older exports by its output layout or its name."""
    if head := config.metadata("head"):
        return bool(head == "RTDETRDecoder")
    shape, row = config.outputs[0].shape or (), 4 + len(config.metadata("names") or ())
    if len(shape) == 3 and shape[2] != FINAL_BOX_VALUES and shape[1:].count(row) == 1:
        return shape[2] == row
    # The description ends with the training data's path, which could contain "rtdetr" by chance.
    name = str(config.metadata("description")).partition(" trained on")[0]
    return "rtdetr" in name.lower().replace("-", "")


def _gives_final_boxes(config: ModelConfig) -> bool:
    """Tell whether the boxes need no NMS. Old YOLOv10 exports show that only by their shape."""
    arguments, shape = config.metadata("args"), config.outputs[0].shape or ()
    has_nms = isinstance(arguments, dict) and arguments.get("nms")
    return bool(config.metadata("end2end") or has_nms or shape[-1:] == (FINAL_BOX_VALUES,))
