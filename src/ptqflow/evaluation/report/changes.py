"""Single samples for the report: those whose prediction changed, and those with most error."""

import base64
from dataclasses import dataclass

import numpy as np

from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.tasks.drawing import as_jpeg, thumbnail
from ptqflow.tasks.task import Change

MAX_PICTURES, MAX_WORST = 24, 6


@dataclass(frozen=True)
class ChangedSample:
    name: str
    change: Change
    # As data: addresses. Two are the float and the quantized model's.
    pictures: list[str]


@dataclass(frozen=True)
class WorstSample:
    name: str
    sqnr_db: float
    # The share of the tensors that peak outside their calibrated range.
    outside: float | None
    picture: str | None


def changed_samples(
    comparison: Comparison, samples: Samples, facts: DataFacts
) -> tuple[int, list[ChangedSample]] | None:
    """How many changed, and those that changed most. None if the task has no words for that."""
    task, seen, names, labels = comparison.task, comparison.seen, samples.names, samples.labels
    if task is None or len(seen) != len(names) or task.describe(seen[0], labels[0]) is None:
        return None
    if not comparison.scores and facts.recipe is None:
        return None
    differences = list(map(task.difference, seen))
    changed = sorted(np.flatnonzero(differences).tolist(), key=lambda n: -differences[n])
    shown = []
    for number in changed[:MAX_PICTURES]:
        change, pictures = task.describe(seen[number], labels[number]), []
        if (picture := _input_picture(samples, number, facts)) is not None:
            small = thumbnail(picture)
            pictures = task.draw(seen[number], small, len(small) / len(picture))
        assert change is not None
        shown.append(ChangedSample(names[number], change, list(map(_address, pictures))))
        if len(shown) * len(pictures) >= MAX_PICTURES:
            break
    return len(changed), shown


def worst_batches(comparison: Comparison) -> list[int]:
    return list(np.argsort(comparison.sqnrs_db, kind="stable")[:MAX_WORST].tolist())


def worst_samples(
    comparison: Comparison, samples: Samples, facts: DataFacts, outside: dict[int, float]
) -> list[WorstSample]:
    found = []
    for index in worst_batches(comparison):
        batch = samples.select([index])
        picture = _input_picture(batch, 0, facts)
        name = batch.names[0] + f" and {len(batch.names) - 1} more" * (len(batch.names) > 1)
        address = None if picture is None else _address(thumbnail(picture))
        found.append(WorstSample(name, comparison.sqnrs_db[index], outside.get(index), address))
    return found


def _input_picture(samples: Samples, number: int, facts: DataFacts) -> np.ndarray | None:
    """As RGB bytes."""
    if facts.recipe is None or samples.scaling is None:
        return None
    index, row = samples.locate(number)
    (pixels,) = samples.unscaled()[index].feed.values()
    pixels = pixels[row] if pixels.ndim == 4 else pixels
    pixels = np.moveaxis(pixels, 0, -1) if facts.recipe.layout == "nchw" else pixels
    channels = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "grey": [0, 0, 0]}[facts.recipe.color]
    return np.ascontiguousarray(pixels[..., channels].clip(0, 255), np.uint8)


def _address(picture: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(picture)).decode()
