"""The table of tasks, and the choice of one for a model and its data."""

from pathlib import Path
from typing import Any

from ptqflow.data.loader import Loader
from ptqflow.data.model_config.huggingface import task_of
from ptqflow.data.recipe import Recipe
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.detection import Detection
from ptqflow.tasks.embedding import Embedding
from ptqflow.tasks.generation import TextToText, Transcription
from ptqflow.tasks.image_to_image import Depth, ImageToImage
from ptqflow.tasks.labelling import Split
from ptqflow.tasks.language import Continuation, Language
from ptqflow.tasks.pixel_labels import find_pixel_labels
from ptqflow.tasks.segmentation import Segmentation
from ptqflow.tasks.speech import Speech
from ptqflow.tasks.task import Clues, Task
from ptqflow.utils.errors import InputError

TaskType = type[Task[Any]]
# The keys are the values of the recipe's `task`.
TASKS: dict[str, TaskType] = {
    "classification": Classification,
    "detection": Detection,
    "segmentation": Segmentation,
    "picture": ImageToImage,
    "depth": Depth,
    "embedding": Embedding,
    "language": Language,
    "speech": Speech,
}
DEFAULT = "classification"
# A folder that decodes has one of these tasks, and no single file does.
PIPELINE_TASKS: dict[str, TaskType] = {
    "transcription": Transcription,
    "text_to_text": TextToText,
    "continuation": Continuation,
}


def task_type(name: str) -> TaskType:
    return (TASKS | PIPELINE_TASKS)[name]


def stated_task(recipe: Recipe | None) -> str | None:
    name = recipe.task if recipe else None
    if name is not None and name not in TASKS:
        valid = ", ".join(TASKS)
        raise InputError(f"The recipe's task cannot be {name!r}.\nValid values: {valid}.")
    return name


def pipeline_task(loader: Loader) -> str | None:
    if loader.folder_kind != "encoder-decoder":
        return "continuation" if loader.folder_kind == "decoder" else None
    hears = any(port.name in ("input_features", "input_values") for port in loader.ports)
    return "transcription" if hears else "text_to_text"


def task_name(entries: Split, labels: Path | None, loader: Loader, is_scored: bool = False) -> str:
    """Choose the recipe's task, or else the first task that recognizes the model and its data."""
    config, kind = loader.model_config, entries[0].kind
    if name := pipeline_task(loader) or stated_task(loader.recipe):
        return name
    if loader.recipe and loader.recipe.decoder != "none":
        return "detection"
    if loader.function or not config.outputs:
        return DEFAULT
    if kind in ("texts", "sounds") and (name := task_of(config)):
        return name
    clues = Clues(config, kind, find_pixel_labels(entries, labels, loader, is_scored))
    return next((name for name, task in TASKS.items() if task.recognizes(clues)), DEFAULT)
