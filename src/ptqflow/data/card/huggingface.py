"""What the processors and model classes of Hugging Face's transformers do, from their files."""

import re
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.data.card.card import Card

PROCESSOR = "preprocessor_config.json"
# By the end of a model's class name.
TASKS = {
    "ForImageClassification(WithTeacher)?": "classification",
    "For(Sequence|Audio)Classification": "classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "ForDepthEstimation": "depth",
    "ForImageSuperResolution": "picture",
    "ForCausalLM|LMHeadModel": "language",
    "ForCTC": "speech",
}
FEATURES = re.compile(r".*(hidden_state|embed|pooler).*")


def task_of(card: Card) -> str | None:
    """A model may be exported without the head that its config names."""
    if card.outputs and all(FEATURES.fullmatch(port.name) for port in card.outputs):
        return "embedding"
    found = (task for ending, task in TASKS.items() if re.search(f"({ending})$", class_of(card)))
    return next(found, None)


def class_of(card: Card) -> str:
    architectures = card.config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def reduces_labels(card: Card) -> bool:
    """Whether its masks count from 1, with 0 for no class, as those of ADE20K do."""
    return any(map(image_settings(card).get, ("do_reduce_labels", "reduce_labels")))


def image_settings(card: Card) -> dict[str, Any]:
    """Transformers 5 nests them in the processor's file, and looks there first."""
    settings = card.read("processor_config.json").get("image_processor") or card.read(PROCESSOR)
    if not isinstance(settings, dict):
        raise InputError(
            f"image_processor in the processor_config.json of {card} is no JSON object.\n"
            "Copy the file from the model's repository."
        )
    return settings


def text_fields(card: Card) -> dict[str, Any] | None:
    return {"task": task_of(card)} if card.find("tokenizer.json") else None
