"""Give a detector's boxes the indices of its own classes, or refuse them before any work."""

import dataclasses
import logging

from ptqflow.data.entries import Entry
from ptqflow.data.files.text import whole_number
from ptqflow.data.labels.attach import SORTED
from ptqflow.data.labels.boxes import Boxes, NamedBoxes
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.coco import GIVE_CLASSES
from ptqflow.data.labels.public_datasets import COCO_ID_COUNT, COCO_IDS
from ptqflow.tasks.task import LabelContext, Splits
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# By decoder: how many values a prediction may have besides its class scores.
OTHER_VALUES = {"yolox": (5,), "yolov5": (5,), "yolov8": (4,), "detr": (1,), "rtdetr": (0, 4)}


def has_class_count(labelling: LabelContext, count: int) -> bool:
    """Whether the model's names or its outputs' shapes show that it scores so many classes."""
    if own := labelling.classes or _model_classes(labelling):
        return len(own.names) == count
    recipe, outputs = labelling.loader.recipe, labelling.loader.model_config.outputs
    # Where the scores are an output of their own, the other holds the boxes.
    shapes = sorted(
        (port.shape or () for port in outputs[:2]), key=lambda shape: shape[-1:] == (4,)
    )
    others = OTHER_VALUES.get(recipe.decoder, ()) if recipe else ()
    return bool(shapes) and any(count + other in shapes[0][-2:] for other in others)


def settle_boxes(splits: Splits, labelling: LabelContext) -> tuple[Splits, list[str] | None]:
    listed, own = labelling.classes or _common(labelling.found), _model_classes(labelling)
    labels = [entry.label for entries in splits.values() for entry in entries]
    names = {name for label in labels if isinstance(label, NamedBoxes) for name in label.names}
    if not listed and any(whole_number(name) is None for name in names):
        listed = own or Classes(sorted(names), SORTED)
    settled = {}
    for role, entries in splits.items():
        try:
            settled[role] = _numbered(entries, listed, labelling)
            _matches(_used(settled[role]), listed, labelling)
        except InputError as error:
            settled[role] = labelling.refuse_or_drop(role, entries, error)
    used = set[int]().union(*map(_used, settled.values()))
    numbers, classes = _renumbering(used, listed if used else labelling.classes, labelling)

    def renumbered(entry: Entry) -> Entry:
        if not isinstance(entry.label, Boxes):
            return entry
        moved = [[numbers[int(label)], *rest] for label, *rest in entry.label.rows]
        return dataclasses.replace(entry, label=dataclasses.replace(entry.label, rows=moved))

    return {role: list(map(renumbered, entries)) for role, entries in settled.items()}, classes


def _model_classes(labelling: LabelContext) -> Classes | None:
    model_config = labelling.loader.model_config
    return model_config.classes if labelling.reads_model_config else model_config.metadata_classes


def _used(entries: list[Entry]) -> set[int]:
    return {int(row[0]) for e in entries if isinstance(e.label, Boxes) for row in e.label.rows}


def _numbered(entries: list[Entry], listed: Classes | None, labelling: LabelContext) -> list[Entry]:
    """Classes that are given by name get their places in the list."""
    origins: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry.label, InputError):
            raise entry.label
        for name in entry.label.names if isinstance(entry.label, NamedBoxes) else ():
            origins.setdefault(name, entry.label.where)
    is_sorted = listed is not None and listed.source == SORTED and bool(origins)
    if (
        listed
        and is_sorted
        and not has_class_count(labelling, len(listed.names) + labelling.offset)
    ):
        raise InputError(
            f"The labels name {len(listed.names)} classes ({listing(listed.names, 3)}), and "
            f"nothing shows where those are among the model's.\n{GIVE_CLASSES}"
        )
    indices = (listed or Classes([], "data.classes")).indices(origins)
    if listed and (beyond := [name for name in indices if indices[name] >= len(listed.names)]):
        raise InputError(
            f"{origins[beyond[0]]} has class {beyond[0]}, but {listed.source} lists only "
            f"{len(listed.names)}.\nCount the classes from 0, and list them all."
        )
    return [
        dataclasses.replace(e, label=e.label.numbered(indices))
        if isinstance(e.label, NamedBoxes)
        else e
        for e in entries
    ]


def _common(found: list[Classes]) -> Classes | None:
    for other in found[1:]:
        if other.names != found[0].names:
            raise InputError(
                f"The splits' classes differ: {found[0].source} are not {other.source}.\n"
                f"{GIVE_CLASSES}"
            )
    return found[0] if found else None


def _matches(
    used: set[int], listed: Classes | None, labelling: LabelContext
) -> dict[int, int] | None:
    """The model's index of each class, where both it and the labels have names of their own."""
    own = _model_classes(labelling)
    if not own or not listed or labelling.classes or own.names == listed.names:
        return None
    places = [own.find(name) for name in listed.names]
    if all(n < len(places) and len(places[n]) == 1 for n in used):
        return {n: min(places[n]) for n in used}
    # One list in two spellings, as with motorbike and motorcycle.
    is_in_order = all(n in found for n, found in enumerate(places) if found)
    if len(places) == len(own.names) and is_in_order and any(places):
        return {n: n for n in used}
    unknown = (listed.names[n] for n in sorted(used) if n < len(places) and len(places[n]) != 1)
    raise InputError(
        f"{listing(map(repr, unknown), 3)} of {listed.source} are no classes in {own.source}.\n"
        "Name them as the model does, or set data.classes to a file of those names, in its order."
    )


def _renumbering(
    used: set[int], listed: Classes | None, labelling: LabelContext
) -> tuple[dict[int, int], list[str] | None]:
    """From the labels' classes to the model's, and the names of the model's."""
    model_config, recipe, own = (
        labelling.loader.model_config,
        labelling.loader.recipe,
        _model_classes(labelling),
    )
    if own and listed is own:
        return {n: n for n in used}, own.names
    if own and (matches := _matches(used, listed, labelling)) is not None:
        return matches, own.names
    # DETR's last score is for "no object".
    width = COCO_ID_COUNT + bool(recipe and recipe.decoder == "detr")
    scores_ids = any(port.shape and port.shape[-1] == width for port in model_config.outputs[:2])
    scores_ids = scores_ids and recipe is not None and recipe.decoder in ("detr", "rtdetr")
    count = len(listed.names) if listed else max(len(COCO_IDS), max(used, default=0) + 1)
    if scores_ids and count == len(COCO_IDS) and not labelling.offset:
        if used:
            log.info("Taking the labels as COCO's 80 classes, which the model scores by 91 ids.")
        by_id = dict(zip(COCO_IDS, listed.names if listed else (), strict=False))
        spread = [by_id.get(n, "N/A") for n in range(COCO_ID_COUNT)] if by_id else None
        return dict(enumerate(COCO_IDS)), own.names if own else spread
    names = labelling.names(listed) or (own.names if own else None)
    return {n: n + labelling.offset for n in used}, names
