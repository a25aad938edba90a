"""Choose and store the calibration, tuning and evaluation splits that the `data` settings name."""

import hashlib
import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from ptqflow.data.checks import check_calibration, without_overlap
from ptqflow.data.facts import DataFacts
from ptqflow.data.images.video import spread
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.yolo import dataset_classes, is_dataset_yaml
from ptqflow.data.listing import list_entries
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.data.texts.pooling import WEIGHTS
from ptqflow.tasks.labelling import LabelContext, Split, Splits, unlabelled
from ptqflow.tasks.registry import TaskType, task_name, task_type
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import Between, Count

log = logging.getLogger(__name__)

NO_LABELS = "none"
ROLES = ("calibration", "tuning", "evaluation")
# From this many videos on, each goes whole to one split. With fewer, one odd video would dominate.
MIN_WHOLE_VIDEOS = 4
# This share of a video goes unused between its calibration frames and its evaluation frames.
VIDEO_GAP = 0.2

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


def choose_entries(options: DataOptions, loader: Loader) -> tuple[Splits, DataFacts]:
    """List and label each split's entries, up to its data.max_* limit. No image is decoded yet."""
    is_halved = not (options.evaluation or is_dataset_yaml(options.calibration))
    labels = options.evaluation_labels
    if is_halved and _label_path(options, "evaluation") and not options.calibration_labels:
        options = replace(options, calibration_labels=labels, evaluation_labels=None)
    sources = _sources(options, loader)
    any_kind, texts = loader.function is not None, loader.takes_text
    files = {role: list_entries(path, any_kind, texts, role) for role, path in sources.items()}
    return _label_and_limit(files, sources, options, loader)


def choose_split(options: DataOptions, loader: Loader, role: str) -> tuple[Split, DataFacts]:
    """List and label only the evaluation data. `role` selects the split of a YOLO data.yaml."""
    source = options.evaluation or ""
    files = {"evaluation": list_entries(source, False, loader.takes_text, role)}
    listed, facts = _label_and_limit(files, {"evaluation": source}, options, loader)
    return listed["evaluation"], facts


def _label_and_limit(
    files: Splits, sources: dict[str, str], options: DataOptions, loader: Loader
) -> tuple[Splits, DataFacts]:
    scored = "evaluation" if "evaluation" in files else "calibration"
    is_scored = NO_LABELS not in (options.evaluation_labels, getattr(options, f"{scored}_labels"))
    name = task_name(files[scored], _label_path(options, scored), loader, is_scored)
    task = task_type(name)
    yamls = (Path(source).expanduser() for source in sources.values() if is_dataset_yaml(source))
    context = LabelContext(
        loader,
        Classes.read(Path(options.classes).expanduser()) if options.classes else None,
        options.label_offset,
        optional_roles=() if options.calibration_labels else ("calibration",),
        class_roles=("evaluation",) if "evaluation" in sources else ("evaluation", "calibration"),
        found_classes=[] if loader.function else list(filter(None, map(dataset_classes, yamls))),
        reads_model_config=reads_model_config(files[scored], loader),
    )
    listed = {}
    for role, entries in files.items():
        is_wanted = getattr(options, f"{role}_labels") != NO_LABELS
        if is_wanted:
            entries = with_labels(task, entries, _label_path(options, role), context)
        entries = loader.expand(entries, task.reads_running_text)
        listed[role] = entries if is_wanted else unlabelled(entries)
    if "evaluation" not in listed:
        listed |= _halves(listed["calibration"], options, loader)
    elif _are_same(listed.get("calibration", []), listed["evaluation"]):
        listed |= _halves(listed["evaluation"], options, loader)
    elif _are_frames(listed["evaluation"]):
        listed["evaluation"] = _unseen_videos(listed)
    listed, classes = task.resolve_labels(listed, context)
    for role, entries in listed.items():
        limit = getattr(options, f"max_{role}")
        if limit is not None and len(entries) > limit:
            log.info("Taking %d of %d %s samples (data.max_%s).", limit, len(entries), role, role)
            if _are_frames(entries) and not loader.streams:
                listed[role] = spread(entries, limit)
            else:
                listed[role], _ = _split(entries, limit, options, loader)
    return listed, gather_facts(listed, loader, name, classes)


def with_labels(kind: TaskType, entries: Split, path: Path | None, context: LabelContext) -> Split:
    """Read a split's labels. If the user gave no `path`, an error is deferred instead of raised.

    The error becomes each entry's label. `Task.resolve_labels` raises it if the split needs labels.
    """
    try:
        return kind.read_labels(entries, path, context)
    except InputError as error:
        if path is not None:
            raise
        return [replace(entry, label=error) for entry in entries]


def gather_facts(listed: Splits, loader: Loader, task: str, classes: list[str] | None) -> DataFacts:
    kinds = {entries[0].kind for entries in listed.values()}
    recipe = loader.transform.recipe if any(map(loader.uses_recipe, kinds)) else None
    stated = loader.model_config.metadata_classes
    uses_config_files = kinds & {"texts", "sounds"} and not loader.function
    facts = DataFacts(classes, recipe, task, len(stated.names) if stated else None)
    facts = facts.with_pooling(loader.model_config)
    files = loader.model_config.files if uses_config_files else {}
    # These config files are copied into the export unencrypted, so weight files are left out.
    companions = {name: file for name, file in files.items() if not name.endswith(WEIGHTS)}
    return replace(facts, companions=companions)


def reads_model_config(entries: Split, loader: Loader) -> bool:
    """Tell whether preprocessing comes from the model's config files. If so, class names do too."""
    return loader.is_auto or (entries[0].kind in ("texts", "sounds") and not loader.function)


def store_splits(listed: Splits, loader: Loader, folder: Path | None = None) -> dict[str, Samples]:
    samples = {}
    for role, entries in listed.items():
        samples[role] = loader.store_entries(entries, folder and folder / role, role)
    check_calibration(samples["calibration"])
    for role in sorted(samples.keys() - {"evaluation"}):
        samples["evaluation"] = without_overlap(samples["evaluation"], samples[role], role)
    if folder:
        for role, stored in samples.items():
            stored.save_index(folder / role)
    return samples


def open_tuning(folder: Path, share: float, seed: int) -> Samples:
    """Open the stored tuning split. Without one, take a `share` of the calibration samples."""
    if (folder / "tuning").exists():
        return Samples.open(folder / "tuning")
    calibration = Samples.open(folder / "calibration")
    return calibration.split(share, seed)[0] if len(calibration) > 1 else calibration


def _sources(options: DataOptions, loader: Loader) -> dict[str, str]:
    if not options.calibration:
        raise InputError("data.calibration is not set.\nGive a folder of images, or other data.")
    sources = {role: getattr(options, role) for role in ROLES if getattr(options, role)}
    if is_dataset_yaml(options.calibration) and not loader.function:
        sources.setdefault("evaluation", options.calibration)
    for role in ROLES:
        if role not in sources and _label_path(options, role):
            raise InputError(f"data.{role}_labels is set, but data.{role} is not.\nSet both.")
    return sources


def _label_path(options: DataOptions, role: str) -> Path | None:
    labels = getattr(options, f"{role}_labels")
    return None if labels in (None, NO_LABELS) else Path(labels).expanduser()


def _are_same(first: Split, second: Split) -> bool:
    pairs = zip(first, second, strict=True)
    is_same = (a.row == b.row and a.path.resolve() == b.path.resolve() for a, b in pairs)
    return len(first) == len(second) and all(is_same)


def _halves(entries: Split, options: DataOptions, loader: Loader) -> Splits:
    if len(entries) < 2:
        raise InputError("One sample cannot both calibrate and evaluate.\nGive more samples.")
    if _are_frames(entries):
        calibration, evaluation = _split_videos(entries, options, loader)
    else:
        count = _share_of(len(entries), options.calibration_share)
        count = min(count, options.max_calibration or count)
        calibration, evaluation = _split(entries, count, options, loader)
    log.info("Splitting: %d samples calibrate, and %d evaluate.", len(calibration), len(evaluation))
    if options.evaluation_labels == NO_LABELS:
        evaluation = unlabelled(evaluation)
    return {"calibration": calibration, "evaluation": evaluation}


def _share_of(count: int, share: float) -> int:
    return min(max(round(share * count), 1), count - 1)


def _are_frames(entries: Split) -> bool:
    return entries[0].kind == "videos" and entries[0].row is not None


def _split_videos(frames: Split, options: DataOptions, loader: Loader) -> tuple[Split, Split]:
    """Neighbouring frames are near copies, so split by video, or else cut each video in time."""
    videos = [list(group) for _, group in itertools.groupby(frames, lambda frame: frame.path)]
    if len(videos) >= MIN_WHOLE_VIDEOS or min(map(len, videos)) < 2:
        files = [replace(video[0], row=None) for video in videos]
        count = _share_of(len(files), options.calibration_share)
        chosen = {file.path for file in _split(files, count, options, loader)[0]}
        return [f for f in frames if f.path in chosen], [f for f in frames if f.path not in chosen]
    calibration, evaluation = [], []
    for video in videos:
        gap = int(VIDEO_GAP * len(video))
        end = _share_of(len(video) - gap, options.calibration_share)
        calibration += video[:end]
        evaluation += video[end + gap :]
    return calibration, evaluation


def _unseen_videos(listed: Splits) -> Split:
    """Keep the evaluation frames of the videos that no other split has a frame of."""
    paths = {role: {entry.path for entry in entries} for role, entries in listed.items()}
    own = paths.pop("evaluation")
    fitted = {path.resolve() for others in paths.values() for path in others}
    if (seen := {path for path in own if path.resolve() in fitted}) == own:
        raise InputError(
            "The model is fitted to all evaluation videos.\nGive other videos, or none."
        )
    if seen:
        log.warning("Leaving out %d evaluation video(s) that the model is fitted to.", len(seen))
    return [entry for entry in listed["evaluation"] if entry.path not in seen]


def _split(entries: Split, count: int, options: DataOptions, loader: Loader) -> tuple[Split, Split]:
    """Return `count` random entries and the rest, keeping their order and each class's share."""
    if loader.streams:
        return entries[:count], entries[count:]  # Frames must stay consecutive.

    # The shuffle sorts by hashes of names, so adding files moves few samples between splits.
    def uniform(*key: object) -> float:
        digest = hashlib.sha256(repr((options.seed, key)).encode()).digest()
        return int.from_bytes(digest[:6]) / 2**48

    classes = defaultdict(list)
    for position, entry in enumerate(entries):
        classes[entry.label if isinstance(entry.label, int | str) else None].append(position)
    quantiles: dict[int, float] = {}
    for label, members in classes.items():
        members.sort(key=lambda position: uniform(entries[position].name, entries[position].row))
        start = uniform(label)
        for rank, position in enumerate(members):
            quantiles[position] = (rank + start) / len(members)
    order = sorted(quantiles, key=quantiles.__getitem__)
    return [entries[n] for n in sorted(order[:count])], [entries[n] for n in sorted(order[count:])]
