"""The samples whose prediction changed, with their pictures."""

import base64
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from ptqflow.base.errors import listing
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.evaluation.classification import Ranking

MOST_SHOWN = 24
WORDNET_ID = re.compile(r"^n[0-9]{8}\W+(?=\w)")
THUMBNAIL_SIDE = 160
# Boxes count from the first score. One that is still over the second has not gone.
CONFIDENT, PRESENT = 0.5, 0.3


@dataclass(frozen=True)
class Change:
    name: str
    before: str
    after: str
    label: str | None
    # A data: address.
    picture: str | None


def changed_samples(
    comparison: Comparison, samples: Samples, facts: DataFacts
) -> tuple[int, list[Change]] | None:
    """How many changed, and the first of them. None for a task that has no classes."""
    wanted, got = comparison.wanted, comparison.got
    if not {"agreement", "map"} & comparison.figures.keys() or "metric" in comparison.figures:
        return None
    changed = [n for n, pair in enumerate(zip(wanted, got, strict=True)) if _differ(*pair)]
    names, labels, shown = samples.names, samples.labels, changed[:MOST_SHOWN]

    def named(index: int) -> str:
        if facts.classes and 0 <= index < len(facts.classes):
            return WORDNET_ID.sub("", facts.classes[index])
        return f"class {index}"

    def wording(prediction: Any) -> str:
        if isinstance(prediction, Ranking):
            return named(prediction.best[0])
        found = sorted(_objects(prediction, CONFIDENT).items())
        return listing((f"{named(index)} ({count})" for index, count in found), 4) or "nothing"

    return len(changed), [
        Change(
            names[n],
            wording(wanted[n]),
            wording(got[n]),
            named(labels[n]) if isinstance(labels[n], int) else None,
            _picture(samples, n, facts),
        )
        for n in shown
    ]


def _differ(before: Any, after: Any) -> bool:
    if isinstance(before, Ranking):
        return bool(before.best[0] != after.best[0])
    pairs = (before, after), (after, before)
    return any(_objects(a, CONFIDENT) - _objects(b, PRESENT) for a, b in pairs)


def _objects(boxes: np.ndarray, least: float) -> Counter[int]:
    return Counter(boxes[boxes[:, 5] >= least, 0].astype(int).tolist())


def _picture(samples: Samples, number: int, facts: DataFacts) -> str | None:
    if facts.recipe is None or samples.scaling is None:
        return None
    index, row = samples.locate(number)
    (pixels,) = samples.unscaled()[index].feed.values()
    pixels = pixels[row] if pixels.ndim == 4 else pixels
    pixels = np.moveaxis(pixels, 0, -1) if facts.recipe.layout == "nchw" else pixels
    bgr = (pixels if facts.recipe.color == "bgr" else pixels[..., ::-1]).clip(0, 255)
    ratio = min(THUMBNAIL_SIDE / max(bgr.shape[:2]), 1)
    size = [max(round(side * ratio), 1) for side in bgr.shape[1::-1]]
    small = cv2.resize(np.ascontiguousarray(bgr, np.uint8), size, interpolation=cv2.INTER_AREA)
    return (
        "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", small)[1].data).decode()
    )
