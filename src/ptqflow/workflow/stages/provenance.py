"""What a model was made from, as the manifest and MLflow show it."""

from pathlib import Path
from typing import Any

from ptqflow.graph.files import hash_model
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import read_json
from ptqflow.workflow.config import flatten

# The parts of a stage's identity that are not settings.
NOT_PARAMETERS = ("inputs", "functions", "times", "runtime", "code", "versions")


def provenance(record: Path, original: Path, quantized: Path) -> dict[str, Any]:
    """The hashes, settings and versions of all stages so far, read from a stage.json."""
    stages = read_json(record)["stages"]
    inputs = stages["preprocess"]["inputs"]
    if hash_model(original) != inputs["model"]:
        raise InputError(
            f"{original} has changed since it was calibrated.\nRun all the stages again."
        )
    sections: dict[str, Any] = {}
    for identity in stages.values():
        sections |= {key: value for key, value in identity.items() if key not in NOT_PARAMETERS}
    parameters = {
        key.replace("preprocess.recipe.", "preprocess."): value
        for key, value in flatten(sections).items()
    }
    hashes = {"float_model" if key == "model" else key: value for key, value in inputs.items()}
    return {
        "hashes": hashes | {"quantized_model": hash_model(quantized)},
        "parameters": parameters,
        "versions": stages["quantize"]["versions"],
    }
