"""Map the classes of labelled boxes to a detector's indices, and fail early on a mismatch."""

import dataclasses
import logging

from ptqflow.data.entries import Entry
from ptqflow.data.files.text import whole_number
from ptqflow.data.labels.attach import SORTED
from ptqflow.data.labels.boxes import Boxes, NamedBoxes
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.coco import COCO_ID_COUNT, COCO_IDS, GIVE_CLASSES
from ptqflow.tasks.labelling import LabelContext, Resolved, Split, Splits
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# How many values a decoder's prediction may have besides its class scores.
# For example, YOLOX has 4 coordinates and an objectness score, and DETR a "no object" score.
OTHER_VALUES = {"yolox": (5,), "yolov5": (5,), "yolov8": (4,), "detr": (1,), "rtdetr": (0, 4)}
# The model's class index for each class number in the labels.
Numbers = dict[int, int]


def has_class_count(context: LabelContext, count: int) -> bool:
    if model_classes := context.classes or _model_classes(context):
        return len(model_classes.names) == count
    recipe, outputs = context.loader.recipe, context.loader.model_config.outputs
    # If scores and boxes are separate outputs, sort the scores first.
    shapes = [port.shape or () for port in outputs[:2]]
    shapes.sort(key=lambda shape: shape[-1:] == (4,))
    others = OTHER_VALUES.get(recipe.decoder, ()) if recipe else ()
    return bool(shapes) and any(count + other in shapes[0][-2:] for other in others)


def resolve_boxes(splits: Splits, context: LabelContext) -> Resolved:
    listed = context.classes or next(iter(context.found_classes), None)
    for other in context.found_classes:
        if listed and not context.classes and other.names != listed.names:
            cause = f"The splits' classes differ: {listed.source} are not {other.source}"
            raise InputError(f"{cause}.\n{GIVE_CLASSES}")
    labels = [entry.label for entries in splits.values() for entry in entries]
    names = {name for label in labels if isinstance(label, NamedBoxes) for name in label.names}
    if not listed and any(whole_number(name) is None for name in names):
        listed = _model_classes(context) or Classes(sorted(names), SORTED)
    resolved = {}
    for role, entries in splits.items():
        try:
            resolved[role] = _numbered(entries, listed, context)
            _matches(_used_classes(resolved[role]), listed, context)  # Raises on unknown names.
        except InputError as error:
            resolved[role] = context.refuse_or_drop(role, entries, error)
    used = set[int]().union(*map(_used_classes, resolved.values()))
    numbers, classes = _renumbering(used, listed if used else context.classes, context)

    def renumbered(entry: Entry) -> Entry:
        if not isinstance(entry.label, Boxes):
            return entry
        moved = [[numbers[int(label)], *rest] for label, *rest in entry.label.rows]
        return dataclasses.replace(entry, label=dataclasses.replace(entry.label, rows=moved))

    return {role: list(map(renumbered, entries)) for role, entries in resolved.items()}, classes


def _model_classes(context: LabelContext) -> Classes | None:
    config = context.loader.model_config
    return config.classes if context.reads_model_config else config.metadata_classes


def _used_classes(entries: Split) -> set[int]:
    return {int(row[0]) for e in entries if isinstance(e.label, Boxes) for row in e.label.rows}


def _numbered(entries: Split, listed: Classes | None, context: LabelContext) -> Split:
    origins: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry.label, InputError):
            raise entry.label
        for name in entry.label.names if isinstance(entry.label, NamedBoxes) else ():
            origins.setdefault(name, entry.label.where)
    is_sorted = listed is not None and listed.source == SORTED and bool(origins)
    if listed and is_sorted and not has_class_count(context, len(listed.names) + context.offset):
        raise InputError(
            f"The labels name {len(listed.names)} classes ({listing(listed.names, 3)}), and "
            f"nothing shows where those are among the model's.\n{GIVE_CLASSES}"
        )
    indices = (listed or Classes([], "data.classes")).indices(origins)
    if listed and (beyond := [name for name in indices if indices[name] >= len(listed.names)]):
        cause = f"{origins[beyond[0]]} has class {beyond[0]}, but {listed.source} lists only"
        raise InputError(f"{cause} {len(listed.names)}.\nCount from 0, and list all classes.")
    numbered = list(entries)
    for position, entry in enumerate(entries):
        if isinstance(entry.label, NamedBoxes):
            numbered[position] = dataclasses.replace(entry, label=entry.label.numbered(indices))
    return numbered


def _matches(used: set[int], listed: Classes | None, context: LabelContext) -> Numbers | None:
    """Map label classes to model classes by name, if the two have different class lists."""
    stated = _model_classes(context)
    if not stated or not listed or context.classes or stated.names == listed.names:
        return None
    candidates = [stated.find(name) for name in listed.names]
    if all(n < len(candidates) and len(candidates[n]) == 1 for n in used):
        return {n: min(candidates[n]) for n in used}
    # Accept equally long lists that differ only by synonyms, such as motorbike and motorcycle.
    is_in_order = all(n in indices for n, indices in enumerate(candidates) if indices)
    if len(candidates) == len(stated.names) and is_in_order and any(candidates):
        return {n: n for n in used}
    unknown = [listed.names[n] for n, at in enumerate(candidates) if n in used and len(at) != 1]
    raise InputError(
        f"{listing(map(repr, unknown), 3)} of {listed.source} are not classes in {stated.source}.\n"
        "Name them as the model does, or set data.classes to a file of those names, in its order."
    )


def _renumbering(
    used: set[int], listed: Classes | None, context: LabelContext
) -> tuple[Numbers, list[str] | None]:
    """Return the map from label classes to model classes, and the model's class names."""
    config, recipe = context.loader.model_config, context.loader.recipe
    model_classes = _model_classes(context)
    if model_classes and listed is model_classes:
        return {n: n for n in used}, model_classes.names
    if model_classes and (matches := _matches(used, listed, context)) is not None:
        return matches, model_classes.names
    # COCO's 80 classes have ids from 1 to 90, with gaps. A DETR model may output a score for every
    # id from 0 to 90, so labels must be mapped to ids. The original DETR also scores "no object".
    width = COCO_ID_COUNT + bool(recipe and recipe.decoder == "detr")
    scores_ids = any(port.shape and port.shape[-1] == width for port in config.outputs[:2])
    scores_ids = scores_ids and recipe is not None and recipe.decoder in ("detr", "rtdetr")
    count = len(listed.names) if listed else max(len(COCO_IDS), max(used, default=0) + 1)
    if scores_ids and count == len(COCO_IDS) and not context.offset:
        if used:
            log.info("Taking the labels as COCO's 80 classes, which the model scores by 91 ids.")
        by_id = dict(zip(COCO_IDS, listed.names if listed else (), strict=False))
        names_by_id = [by_id.get(n, "N/A") for n in range(COCO_ID_COUNT)] if by_id else None
        return dict(enumerate(COCO_IDS)), model_classes.names if model_classes else names_by_id
    names = context.names(listed) or (model_classes.names if model_classes else None)
    return {n: n + context.offset for n in used}, names
