"""Read the task and the processor settings from the config files of transformers."""

import re
from typing import Any

from ptqflow.data.model_config.config import ModelConfig, typed
from ptqflow.graph.feeding import PRESENT

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
# The task that each ending of an architecture's name stands for.
ARCHITECTURE_TASKS = {
    "ForImageClassification(WithTeacher)?": "classification",
    "For(Sequence|Audio)Classification": "classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "ForDepthEstimation": "depth",
    "ForImageSuperResolution": "picture",
    "ForCausalLM|LMHeadModel": "language",
    "ForCTC": "speech",
}
# Matches the output names of a model that was exported without its task head.
FEATURES = re.compile(r".*(hidden_state|embed|pooler).*")


def task_of(config: ModelConfig) -> str | None:
    """Tell the task from the architecture, unless the model was exported without its head."""
    results = [port.name for port in config.outputs if not PRESENT.match(port.name)]
    if results and all(map(FEATURES.fullmatch, results)):
        return "embedding"
    for ending, task in ARCHITECTURE_TASKS.items():
        if re.search(f"({ending})$", architecture(config)):
            return task
    return None


def architecture(config: ModelConfig) -> str:
    architectures = config.json.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def reduces_labels(config: ModelConfig) -> bool:
    """Tell whether masks number the classes from 1, with 0 for unlabelled, as in ADE20K."""
    return any(map(image_settings(config).get, ("do_reduce_labels", "reduce_labels")))


def processor_settings(config: ModelConfig, *sections: str) -> tuple[str, dict[str, Any]]:
    """Return the name of the processor's config file, and its settings.

    transformers 5 nests the settings in processor_config.json, under one of the keys `sections`.
    """
    for section in sections:
        if nested := typed(PROCESSOR, config.read(PROCESSOR), section, dict):
            return PROCESSOR, nested
    return PREPROCESSOR, config.read(PREPROCESSOR)


def image_settings(config: ModelConfig) -> dict[str, Any]:
    return processor_settings(config, "image_processor")[1]


def text_fields(config: ModelConfig) -> dict[str, Any] | None:
    return {"task": task_of(config)} if config.find("tokenizer.json") else None
