"""Which task a model and its data have."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import MASK_FOLDERS
from ptqflow.data.images.files import read_image
from ptqflow.data.images.transform import Geometry
from ptqflow.data.labels.paired import (
    VOID,
    Content,
    find_files,
    parallel_folder,
    read_values,
    with_paired_files,
)
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.huggingface import class_of, task_of
from ptqflow.data.texts.source import SEGMENTS
from ptqflow.tasks import segmentation
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.depth import Depth
from ptqflow.tasks.detection import Detection
from ptqflow.tasks.embedding import Embedding
from ptqflow.tasks.image_to_image import ImageToImage
from ptqflow.tasks.language import Language
from ptqflow.tasks.speech import VOCABULARY, Speech
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task[Any]]] = {
    "classification": Classification,
    "detection": Detection,
    "segmentation": segmentation.Segmentation,
    "picture": ImageToImage,
    "depth": Depth,
    "embedding": Embedding,
    "language": Language,
    "speech": Speech,
}
DEFAULT = "classification"
FOLDERS = {"segmentation": MASK_FOLDERS, "picture": ImageToImage.folders, "depth": Depth.folders}
CONTENTS: dict[str, Content] = {"segmentation": "mask", "picture": "picture", "depth": "depth"}
MAX_TRIED = 64
# A model that tags each token has fewer scores than this, and a vocabulary has more.
MAX_TAGS = 100


def task_name(
    entries: list[Entry], labels: Path | None, loader: Loader, is_scored: bool = False
) -> str:
    """The recipe's, or else what the model's files, its outputs and the labels show."""
    recipe, model_config, kind = loader.recipe, loader.model_config, entries[0].kind
    if recipe and (recipe.task or recipe.decoder != "none"):
        return recipe.task or "detection"
    if loader.function or not model_config.outputs:
        return DEFAULT
    shape = model_config.outputs[0].shape or ()
    if kind == "texts":
        return task_of(model_config) or _of_text_model(model_config)
    if kind == "sounds":
        return task_of(model_config) or (
            "speech" if len(shape) == 3 and model_config.find(VOCABULARY) else DEFAULT
        )
    if kind != "images" or (shape and sum(size != 1 for size in shape[1:]) < 2):
        return DEFAULT
    if labels is not None:
        return (_of_paired_files(entries, labels) if labels.is_dir() else None) or DEFAULT
    return (
        _of_nearby_files(entries, model_config, is_scored) if loader.looks_for_labels else None
    ) or DEFAULT


def _of_text_model(model_config: ModelConfig) -> str:
    """For a class of model that has no task of its own, or with no config at all."""
    output, name = model_config.outputs[0], class_of(model_config)
    if len(shape := output.shape or ()) != 3:
        return DEFAULT
    if "logits" not in output.name:
        return "embedding" if not name or name.endswith("Model") else DEFAULT
    is_encoder = any(port.name in SEGMENTS for port in model_config.inputs)
    scores_words = isinstance(shape[2], str) or shape[2] > MAX_TAGS
    return "language" if scores_words and not name and not is_encoder else DEFAULT


def _of_paired_files(entries: list[Entry], folder: Path) -> str | None:
    """By the folder's name, or else by the first file."""
    if (file := next(filter(None, find_files(entries[:8], folder)), None)) is None:
        return None
    values, places = read_values(file), {part.lower() for part in folder.parts[-2:]}
    if values.ndim == 2 and values.dtype.kind == "f":
        return "depth"
    named = [name for name, own in FOLDERS.items() if places.intersection(own)]
    return named[0] if len(named) == 1 else "segmentation" if values.ndim == 2 else "picture"


def _of_nearby_files(
    entries: list[Entry], model_config: ModelConfig, is_scored: bool
) -> str | None:
    """Files that do not fit stop only a run that would be scored by them."""
    folder = next(filter(None, (parallel_folder(entries, own) for own in FOLDERS.values())), None)
    if folder is None:
        return None
    sizes = (model_config.outputs[0].shape or ())[1:]
    try:
        name = _of_paired_files(entries, folder) or "picture"
        content = CONTENTS[name]
        for entry in with_paired_files(entries, folder, content)[:: len(entries) // MAX_TRIED + 1]:
            height, width = read_image(entry.path).shape[:2]
            whole = Geometry(height, width, 0, 0, height, width, (height, width))
            values = np.asarray(entry.transformed_label(whole))
            if (
                content == "mask"
                and len(sizes) == 3
                and model_config.outputs[0].dtype.startswith("float")
            ):
                _check_classes(values, sizes, entry.label.path)
    except InputError as error:
        if is_scored:
            raise InputError(
                f"{error} For no labels, set data.evaluation_labels to none."
            ) from error
        log.warning("%s gives no labels: %s", folder, str(error).partition("\n")[0])
        return None
    return name


def _check_classes(mask: np.ndarray, sizes: tuple[int | str, ...], file: Path) -> None:
    ends = [size for size in (sizes[0], sizes[2]) if isinstance(size, int)]
    highest = mask[mask != VOID].max(initial=0)
    if ends and highest >= max(min(ends), 2):
        raise InputError(
            f"{file} holds class {highest}, which the model lacks.\nCheck data.label_offset."
        )
