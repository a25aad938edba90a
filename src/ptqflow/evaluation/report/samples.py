"""The samples that the report shows: those with the most error, and changed predictions."""

import base64
from typing import NamedTuple

import numpy as np

from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.evaluation.ranges import Overshoot
from ptqflow.tasks.drawing import as_jpeg, thumbnail
from ptqflow.tasks.task import Change

# Limits both the changed predictions shown and their images. Embedded images make the page large.
MAX_IMAGES = 24


class Changed(NamedTuple):
    name: str
    change: Change
    # Up to two data URLs: either the input image, or one image with each model's prediction on it.
    images: list[str]


class Worst(NamedTuple):
    name: str
    sqnr_db: float
    # The share of the model's tensors that exceed their calibrated peak on this sample.
    outside_range: float | None
    image: str | None


def changed_samples(comparison: Comparison, facts: DataFacts) -> tuple[int, list[Changed]] | None:
    """Return the number of changed predictions, and the largest changes. None if not reported."""
    task, records, samples = comparison.task, comparison.records, comparison.samples
    names, labels = samples.names, samples.labels
    if task is None or len(records) != len(names) or task.describe(records[0], labels[0]) is None:
        return None
    # With neither a task metric nor an image recipe, the outputs may not be predictions at all.
    if not comparison.scores and facts.recipe is None:
        return None
    differences = list(map(task.difference, records))
    changed = sorted(np.flatnonzero(differences).tolist(), key=lambda n: -differences[n])
    shown = []
    for number in changed[:MAX_IMAGES]:
        change, images = task.describe(records[number], labels[number]), []
        if (image := _input_image(samples, number, facts)) is not None:
            small = thumbnail(image)
            images = task.draw(records[number], small, len(small) / len(image))
        assert change is not None
        shown.append(Changed(names[number], change, list(map(_data_url, images))))
        if len(shown) * len(images) >= MAX_IMAGES:
            break
    return len(changed), shown


def worst_samples(comparison: Comparison, facts: DataFacts, overshoot: Overshoot) -> list[Worst]:
    worst = []
    for index in comparison.worst_batches:
        batch = comparison.samples.select([index])
        first, *others = batch.names
        name = f"{first} and {len(others)} more" if others else first
        image = _input_image(batch, 0, facts)
        url = None if image is None else _data_url(thumbnail(image))
        worst.append(Worst(name, comparison.sqnrs_db[index], overshoot.shares.get(index), url))
    return worst


def _input_image(samples: Samples, number: int, facts: DataFacts) -> np.ndarray | None:
    """A sample as an RGB uint8 image, or None if the model does not take images."""
    if facts.recipe is None or samples.scaling is None:
        return None
    index, row = samples.locate(number)
    (pixels,) = samples.unscaled()[index].feed.values()
    pixels = pixels[row] if pixels.ndim == 4 else pixels
    pixels = np.moveaxis(pixels, 0, -1) if facts.recipe.layout == "nchw" else pixels
    channels = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "grey": [0, 0, 0]}[facts.recipe.color]
    return np.ascontiguousarray(pixels[..., channels].clip(0, 255), np.uint8)


def _data_url(image: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image)).decode()
