"""Export for Horizon's hb_mapper, which quantizes and compiles the float model itself.

The folder holds the user's float model, raw calibration images, a config.yaml and a build script.
"""

import logging
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ptqflow.data.files.text import write_yaml
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Samples
from ptqflow.graph.files import load_model, model_files
from ptqflow.graph.metadata import strip_stack_traces
from ptqflow.graph.signature import Port, inputs_of
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The limits in Horizon's manual. Newer toolchains accept more, so exceeding one only warns.
OPSETS, MAX_IR_VERSION, MAX_OUTPUTS = (10, 11), 7, 32
SCRIPT = """#!/bin/sh
set -e
cd "$(dirname "$0")"
hb_mapper makertbin --config config.yaml --model-type onnx
"""


def write_horizon(
    folder: Path, model: Path, samples: Samples, recipe: Recipe | None, march: str
) -> None:
    if recipe is None:
        raise InputError("Horizon needs raw pixels.\nCalibrate on images, with a recipe.")
    original = load_model(model)
    port = _image_input(original)
    if recipe.size is None:
        raise InputError("Horizon needs images of one size.\nGive the recipe a size.")
    _warn_of_limits(original)
    colour = {"grey": "gray"}.get(recipe.color, recipe.color)
    # hb_mapper reads the files as float32 if their folder's name ends in _f32.
    dumps = folder / f"calibration_{colour}_f32"
    dumps.mkdir(parents=True)
    rows = (row for batch in samples.unscaled() for row in batch.trim(batch.feed[port.name]))
    for number, pixels in enumerate(rows):
        pixels.astype("<f4").tofile(dumps / f"{number:05}.{colour}")
    _copy_model(model, folder)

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


def _copy_model(path: Path, folder: Path) -> None:
    """Copy the model byte for byte, unless it has stack traces, which reveal local paths."""
    for file in model_files(path)[1:]:
        copy = folder / file.relative_to(path.absolute().parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    model = ir.load(path, format="protobuf")
    before = ir.to_proto(model)
    if (stripped := ir.to_proto(strip_stack_traces(model))) == before:
        shutil.copyfile(path, folder / path.name)
    else:
        (folder / path.name).write_bytes(stripped.SerializeToString())


def _image_input(model: ir.Model) -> Port:
    """Return the only input. The config and the calibration files assume one image per run."""
    port, *others = ports = inputs_of(model)
    cure = "Export the model with one image input, whose batch axis is 1 or dynamic."
    if others or len(port.shape or "nchw") != 4:
        raise InputError(f"Horizon needs one input, NCHW or NHWC, not {listing(ports)}.\n{cure}")
    if port.shape and isinstance(port.shape[0], int) and port.shape[0] != 1:
        raise InputError(f"Horizon needs a batch of 1, but it is fixed at {port.shape[0]}.\n{cure}")
    return port


def _warn_of_limits(model: ir.Model) -> None:
    message = "The model has %s, and hb_mapper's manual allows %s. If yours refuses it, %s."
    if (opset := model.opset_imports.get("")) not in OPSETS:
        log.warning(message, f"opset {opset}", "10 and 11", "export the model with opset 11")
    if model.ir_version > MAX_IR_VERSION:
        cure = f"save a model of opset 11 with `model.ir_version = {MAX_IR_VERSION}`"
        log.warning(message, f"IR version {model.ir_version}", f"up to {MAX_IR_VERSION}", cure)
    if (outputs := len(model.graph.outputs)) > MAX_OUTPUTS:
        log.warning(message, f"{outputs} outputs", MAX_OUTPUTS, "join some with a Concat")
