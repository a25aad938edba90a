"""The preprocessing and the outputs of a model that Ultralytics exported."""

from typing import Any

from ptqflow.data.card.card import Card

# Those that give boxes, and `obb`, whose turned boxes are not scored.
DETECTING = ("detect", "segment", "pose")
TASKS = {"classify": "classification", "semantic": "segmentation", "depth": "depth"}
ROW_OF_FINAL_BOXES = 6


def recipe_fields(card: Card) -> dict[str, Any] | None:
    task, size = card.metadata("task"), card.metadata("imgsz")
    # The YOLOv5 repository writes only these two.
    is_yolov5 = task is None and card.metadata("stride") and card.metadata("names")
    is_yolov5 = is_yolov5 and len(card.outputs[0].shape or "???") == 3
    if not (task and size) and not is_yolov5:
        return None
    fields = {
        "default_size": size or 640,
        "color": "grey" if card.metadata("channels") == 1 else "rgb",
        "task": TASKS.get(task),
    }
    if task == "classify":
        return fields | {"resize": "crop", "size_rounding": "torchvision"}
    fields |= {"resize": "letterbox", "size_rounding": "nearest", "antialias": False}
    if is_yolov5:
        return fields | {"decoder": "yolov5"}
    if task not in DETECTING:
        return fields
    maker = f"{card.metadata('head')} {card.metadata('description')}".lower().replace("-", "")
    if "rtdetr" in maker:
        return fields | {"resize": "stretch", "decoder": "rtdetr"}
    return fields | {"decoder": "end2end" if _gives_final_boxes(card) else "yolov8"}


def _gives_final_boxes(card: Card) -> bool:
    """Exports of YOLOv10 are older than the key `end2end`."""
    arguments, shape = card.metadata("args"), card.outputs[0].shape or ()
    has_nms = isinstance(arguments, dict) and arguments.get("nms")
    return bool(card.metadata("end2end") or has_nms or shape[-1:] == (ROW_OF_FINAL_BOXES,))
