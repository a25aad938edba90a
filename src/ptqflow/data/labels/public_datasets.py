"""The class numberings of COCO and ImageNet, which labels and models use without saying so."""

import functools
from collections.abc import Collection
from pathlib import Path

from ptqflow.data.labels.classes import Classes

# COCO's 80 classes have ids up to 90. DETR has a score for each id, while YOLO counts 0 to 79.
COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_ID_COUNT = 91
COCO_IDS = [number for number in range(COCO_ID_COUNT) if number not in COCO_GAPS]
IMAGENET_CLASSES = 1000


def imagenet_classes(labels: Collection[str], named: Classes | None, count: int) -> Classes | None:
    """Return ImageNet-1k's classes if all labels are its WordNet ids.

    `count` is the number of the model's scores, and `named` the model's own class names.
    """
    ids = _imagenet_ids()
    if not labels or not set(ids).issuperset(label.lower() for label in labels):
        return None
    # TensorFlow's models have a background class in front.
    ids = ["background"] * (count - len(ids)) + ids
    if named and len(named.names) == len(ids):
        ids = [f"{wnid} {name}" for wnid, name in zip(ids, named.names, strict=True)]
    return Classes(ids, "ImageNet's classes")


@functools.cache
def _imagenet_ids() -> list[str]:
    return Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").split()
