"""What the processors and model classes of Hugging Face's transformers do, from their files."""

import re
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.utils.errors import InputError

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


def task_of(model_config: ModelConfig) -> str | None:
    """A model may be exported without the head that its config names."""
    if model_config.outputs and all(FEATURES.fullmatch(port.name) for port in model_config.outputs):
        return "embedding"
    found = (
        task for ending, task in TASKS.items() if re.search(f"({ending})$", class_of(model_config))
    )
    return next(found, None)


def class_of(model_config: ModelConfig) -> str:
    architectures = model_config.config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def reduces_labels(model_config: ModelConfig) -> bool:
    """Whether its masks count from 1, with 0 for no class, as those of ADE20K do."""
    return any(map(image_settings(model_config).get, ("do_reduce_labels", "reduce_labels")))


def image_settings(model_config: ModelConfig) -> dict[str, Any]:
    """Transformers 5 nests them in the processor's file, and looks there first."""
    settings = model_config.read("processor_config.json").get(
        "image_processor"
    ) or model_config.read(PROCESSOR)
    if not isinstance(settings, dict):
        raise InputError(
            f"image_processor in the processor_config.json of {model_config} is no JSON object.\n"
            "Copy the file from the model's repository."
        )
    return settings


def text_fields(model_config: ModelConfig) -> dict[str, Any] | None:
    return {"task": task_of(model_config)} if model_config.find("tokenizer.json") else None
