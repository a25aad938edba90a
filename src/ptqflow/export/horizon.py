"""What Horizon's hb_mapper needs to quantize and compile the user's own float model."""

import logging
import shutil
from pathlib import Path

import numpy as np

from ptqflow.base.errors import InputError
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Samples
from ptqflow.data.text import write_yaml
from ptqflow.graph.files import load_model, model_files
from ptqflow.graph.signature import inputs_of

log = logging.getLogger(__name__)

OPSETS = (10, 11)
SCRIPT = """#!/bin/sh
set -e
cd "$(dirname "$0")"
hb_mapper makertbin --config config.yaml --model-type onnx
"""


def write_horizon(
    folder: Path, model: Path, samples: Samples, recipe: Recipe | None, march: str
) -> None:
    if recipe is None:
        raise InputError(
            "Horizon needs raw pixels, and the data came ready for the model.\n"
            "Calibrate on pictures, with a recipe."
        )
    original = load_model(model)
    (port,) = inputs_of(original)
    if recipe.size is None or len(port.shape or "nchw") != 4:
        raise InputError(
            f"Horizon needs a batch of pictures of one size, and input {port} is none.\n"
            "Give the recipe a size, and export the model with a batch axis."
        )
    if (opset := original.opset_imports.get("")) not in OPSETS:
        log.warning("The model has opset %s. Check that your hb_mapper takes more than 11.", opset)
    colour = {"grey": "gray"}.get(recipe.color, recipe.color)
    # hb_mapper reads float32 from a folder whose name ends so.
    dumps = folder / f"calibration_{colour}_f32"
    dumps.mkdir(parents=True)
    rows = (row for batch in samples.unscaled() for row in batch.trim(batch.feed[port.name]))
    for number, pixels in enumerate(rows):
        pixels.astype("<f4").tofile(dumps / f"{number:05}.{colour}")
    source = model.parent.resolve()
    for file in model_files(model)[1:]:
        copy = folder / file.resolve().relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    shutil.copyfile(model, folder / model.name)

    mean, std = (np.broadcast_to(terms, recipe.channels) for terms in (recipe.mean, recipe.std))
    planar = recipe.layout == "nchw"
    shape = (1, recipe.channels, *recipe.size) if planar else (1, *recipe.size, recipe.channels)
    config = {
        "model_parameters": {
            "onnx_model": model.name,
            "march": march,
            "working_dir": "model_output",
            "output_model_file_prefix": model.stem,
        },
        "input_parameters": {
            "input_name": port.name,
            "input_type_train": colour,
            "input_layout_train": recipe.layout.upper(),
            "input_type_rt": colour,
            "input_layout_rt": recipe.layout.upper(),
            "input_shape": "x".join(map(str, shape)),
            "norm_type": "data_mean_and_scale",
            "mean_value": " ".join(map(repr, (recipe.divisor * mean).tolist())),
            "scale_value": " ".join(map(repr, (1 / (recipe.divisor * std)).tolist())),
        },
        "calibration_parameters": {
            "cal_data_dir": f"./{dumps.name}",
            "cal_data_type": "float32",
            "calibration_type": "default",
        },
        "compiler_parameters": {"compile_mode": "latency", "optimize_level": "O3"},
    }
    write_yaml(folder / "config.yaml", config)
    (folder / "build.sh").write_text(SCRIPT, newline="\n")
    (folder / "build.sh").chmod(0o755)
