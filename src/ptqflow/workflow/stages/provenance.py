"""What a model was made from, as the manifest and MLflow show it."""

from pathlib import Path
from typing import Any

from ptqflow.graph.files import hash_model
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import read_json
from ptqflow.workflow.config import flatten

NOT_PARAMETERS = ("inputs", "functions", "times", "runtime", "code", "versions")


def provenance(record: Path, original: Path, quantized: Path) -> dict[str, Any]:
    """From a stage's record, which holds the identity of every stage up to it."""
    stages = read_json(record)["stages"]
    inputs = stages["preprocess"]["inputs"]
    if hash_model(original) != inputs["model"]:
        raise InputError(
            f"{original} has changed since it was calibrated.\nRun all the stages again."
        )
    sections = {
        k: v for identity in stages.values() for k, v in identity.items() if k not in NOT_PARAMETERS
    }
    parameters = {
        k.replace("preprocess.recipe.", "preprocess."): v for k, v in flatten(sections).items()
    }
    hashes = {"float_model" if key == "model" else key: value for key, value in inputs.items()}
    return {
        "hashes": hashes | {"quantized_model": hash_model(quantized)},
        "parameters": parameters,
        "versions": stages["quantize"]["versions"],
    }
