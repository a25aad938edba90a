"""Which task a model and its data have."""

from pathlib import Path
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.data.card.huggingface import task_of
from ptqflow.data.entries import Entry
from ptqflow.data.labels.paired import find_files, parallel_folder, read_values
from ptqflow.data.loader import Loader
from ptqflow.tasks import segmentation
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.depth import Depth
from ptqflow.tasks.detection import Detection
from ptqflow.tasks.embedding import Embedding
from ptqflow.tasks.language import Language
from ptqflow.tasks.picture import Picture
from ptqflow.tasks.speech import VOCABULARY, Speech
from ptqflow.tasks.task import Task

TASKS: dict[str, type[Task[Any]]] = {
    "classification": Classification,
    "detection": Detection,
    "segmentation": segmentation.Segmentation,
    "picture": Picture,
    "depth": Depth,
    "embedding": Embedding,
    "language": Language,
    "speech": Speech,
}
DEFAULT = "classification"


def task_name(entries: list[Entry], labels: Path | None, loader: Loader) -> str:
    """The recipe's, or else what the model's files, its outputs and the labels show."""
    recipe, card, kind = loader.recipe, loader.card, entries[0].kind
    if recipe and (recipe.task or recipe.decoder != "none"):
        return recipe.task or "detection"
    if loader.function:
        return DEFAULT
    output = card.outputs[0] if card.outputs else None
    rank = len(output.shape or ()) if output else 0
    if kind == "texts":
        by_outputs = "language" if output and "logits" in output.name else "embedding"
        return task_of(card) or (by_outputs if rank == 3 else DEFAULT)
    if kind == "sounds":
        return task_of(card) or ("speech" if rank == 3 and card.find(VOCABULARY) else DEFAULT)
    is_map = output is not None and sum(size != 1 for size in (output.shape or "???")[1:]) >= 2
    return (
        _by_paired_files(entries, labels, loader) if kind == "pictures" and is_map else None
    ) or DEFAULT


def _by_paired_files(entries: list[Entry], labels: Path | None, loader: Loader) -> str | None:
    """Files beside the pictures give only a guess, so a damaged one is no error here."""
    if labels is None and loader.looks_for_labels:
        named = {
            "segmentation": segmentation.FOLDERS,
            "picture": Picture.folders,
            "depth": Depth.folders,
        }
        labels = next(filter(None, (parallel_folder(entries, own) for own in named.values())), None)
        if labels is None or not all(find_files(entries, labels)):
            return None
    if labels is None or not labels.is_dir():
        return None
    if (file := next(filter(None, find_files(entries[:8], labels)), None)) is None:
        return None
    places = {part.lower() for part in labels.parts[-2:]}
    try:
        values = read_values(file)
    except InputError:
        return None
    if places & {"depth", "depths"} or (values.ndim == 2 and values.dtype.kind == "f"):
        return "depth"
    if places & set(segmentation.FOLDERS) - {"gt"}:
        return "segmentation" if values.ndim == 2 or not loader.looks_for_labels else None
    is_mask = values.ndim == 2 and not places & set(Picture.folders) - {"gt"}
    return "segmentation" if is_mask else "picture"
