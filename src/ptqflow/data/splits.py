"""From the `data` settings to calibration, tuning and evaluation samples on disk."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ptqflow.base.errors import InputError
from ptqflow.base.files import read_json, write_json
from ptqflow.base.options import Between, Count
from ptqflow.data.checks import check_calibration, check_overlap, without_nan
from ptqflow.data.choose import stratified_split
from ptqflow.data.classes import Classes
from ptqflow.data.entries import Entry
from ptqflow.data.labels import infer_classes, warn_of_numbered_folders, with_class_indices
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import Recipe, load_recipe
from ptqflow.data.samples import Samples
from ptqflow.data.sources import NO_LABELS, list_labelled, without_labels

log = logging.getLogger(__name__)

Share = Annotated[float, Between(0.01, 0.99)]


@dataclass(frozen=True)
class DataOptions:
    calibration: str = ""
    evaluation: str | None = None
    tuning: str | None = None
    classes: str | None = None
    calibration_labels: str | None = None
    evaluation_labels: str | None = None
    tuning_labels: str | None = None
    label_offset: int = 0
    normalized: bool = True
    skip_broken: bool = False
    max_calibration: Count | None = 512
    max_evaluation: Count | None = 5000
    max_tuning: Count | None = 512
    calibration_share: Share = 0.5
    seed: Annotated[int, Between(0)] = 0


@dataclass(frozen=True)
class DataFacts:
    """What later stages and the export need to know about the data."""

    # By the model's output index.
    classes: list[str] | None = None
    # With the model's size and layout filled in. None if the data needed no recipe.
    recipe: Recipe | None = None

    def save(self, folder: Path) -> None:
        content = {"classes": self.classes, "recipe": self.recipe and self.recipe.to_json()}
        write_json(folder / "data.json", content)

    @classmethod
    def load(cls, folder: Path) -> "DataFacts":
        content = read_json(folder / "data.json")
        return cls(content["classes"], content["recipe"] and load_recipe(content["recipe"]))


def choose_entries(
    options: DataOptions, loader: Loader
) -> tuple[dict[str, list[Entry]], DataFacts]:
    """The labelled entries of each split, within the limits. No picture is decoded yet."""
    classes = Classes.read(Path(options.classes).expanduser()) if options.classes else None
    listed, classes = _list_splits(options, loader, classes)
    if loader.recipe is None or loader.recipe.decoder == "none":
        everything = listed["evaluation"] + ([] if options.evaluation else listed["calibration"])
        if classes is None:
            warn_of_numbered_folders(listed["evaluation"])
        classes = classes or infer_classes(everything)
        listed = {
            role: _indexed(role, entries, everything, classes, options)
            for role, entries in listed.items()
        }
    else:
        listed = {
            role: [_shifted(e, options.label_offset) for e in entries]
            for role, entries in listed.items()
        }
    for role, entries in listed.items():
        limit = getattr(options, f"max_{role}")
        if limit is not None and len(entries) > limit:
            log.info("Taking %d of %d %s samples (data.max_%s).", limit, len(entries), role, role)
            listed[role], _ = _split(entries, limit, options, loader)
    recipe = loader.transform.recipe if any(map(loader.uses_recipe, listed.values())) else None
    offset = options.label_offset
    names = ["background"] * offset + classes.names[max(-offset, 0) :] if classes else None
    return listed, DataFacts(names, recipe)


def store_splits(
    listed: dict[str, list[Entry]], loader: Loader, folder: Path | None = None
) -> dict[str, Samples]:
    samples = {}
    for role, entries in listed.items():
        samples[role] = without_nan(loader.store_entries(entries, folder and folder / role), role)
        if folder:
            samples[role].save_index(folder / role)
    check_calibration(samples["calibration"])
    for role in sorted(samples.keys() - {"evaluation"}):
        check_overlap(samples[role], samples["evaluation"], role)
    return samples


def open_tuning(folder: Path, share: float, seed: int) -> Samples:
    """The stored tuning split, or else the share of the calibration samples that stands for it."""
    if (folder / "tuning").exists():
        return Samples.open(folder / "tuning")
    calibration = Samples.open(folder / "calibration")
    return calibration.split(share, seed)[0] if len(calibration) > 1 else calibration


def _list_splits(
    options: DataOptions, loader: Loader, classes: Classes | None
) -> tuple[dict[str, list[Entry]], Classes | None]:
    """The entries, and `classes` or else those of the COCO files."""
    if not options.calibration:
        raise InputError(
            "data.calibration is not set.\nGive a folder of pictures, or another source."
        )
    listed, found = {}, {}
    for role in ("calibration", "tuning", "evaluation"):
        source, labels = getattr(options, role), getattr(options, f"{role}_labels")
        if source:
            listed[role], found[role] = list_labelled(source, labels, loader, classes)
            if not listed[role]:
                raise InputError(f"{source} holds no samples.\nPoint data.{role} at some.")
        elif labels not in (None, NO_LABELS):
            raise InputError(
                f"data.{role}_labels is set, but data.{role} is not.\nSet both, or neither."
            )
    if "evaluation" not in listed:
        entries = listed["calibration"]
        if len(entries) < 2:
            raise InputError("One sample cannot both calibrate and evaluate.\nGive more samples.")
        count = min(max(round(options.calibration_share * len(entries)), 1), len(entries) - 1)
        count = min(count, options.max_calibration or count)
        listed["calibration"], listed["evaluation"] = _split(entries, count, options, loader)
        log.info(
            "No data.evaluation: %d samples calibrate, and %d evaluate.",
            count,
            len(entries) - count,
        )
        if options.evaluation_labels == NO_LABELS:
            listed["evaluation"] = _unlabelled(listed["evaluation"])
    return listed, classes or _common([own for own in found.values() if own])


def _split(
    entries: list[Entry], count: int, options: DataOptions, loader: Loader
) -> tuple[list[Entry], list[Entry]]:
    """A stream's frames stay in a row."""
    if loader.streams:
        return entries[:count], entries[count:]
    return stratified_split(entries, count, options.seed)


def _common(found: list[Classes]) -> Classes | None:
    for other in found[1:]:
        if other.names != found[0].names:
            raise InputError(
                f"The splits' classes differ: {found[0].source} are not {other.source}.\n"
                "Set data.classes to a file of all the model's classes, one a line, in its order."
            )
    return found[0] if found else None


def _indexed(
    role: str,
    entries: list[Entry],
    context: list[Entry],
    classes: Classes | None,
    options: DataOptions,
) -> list[Entry]:
    try:
        return with_class_indices(entries, classes, options.label_offset, context)
    except InputError as error:
        if role != "calibration" or options.calibration_labels:
            raise InputError(f"{error} For no labels, set data.{role}_labels to none.") from error
        return without_labels(entries, error)


def _unlabelled(entries: list[Entry]) -> list[Entry]:
    return [dataclasses.replace(entry, label=None) for entry in entries]


def _shifted(entry: Entry, offset: int) -> Entry:
    if entry.label is None:
        return entry
    rows = [[label + offset, *rest] for label, *rest in entry.label.rows]
    return dataclasses.replace(entry, label=entry.label._replace(rows=rows))
