"""Write the result of the command or the library: a file for a file, and a folder for a folder."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan, web_dtype
from ptqflow.export.options import ExportOptions
from ptqflow.export.package import check_file
from ptqflow.folders.folder import Layout, ModelFolder
from ptqflow.folders.source import FloatModel
from ptqflow.folders.write import Dtype, check_folder_destination, write_folder
from ptqflow.utils.errors import InputError, listing

# These settings change a model's inputs or its file, so that a folder's loader could not use it.
FOR_ONE_FILE = """encrypt fold_preprocessing input_shapes integer_io tensorrt_tables horizon
context_binary""".split()


def check_output(
    model: FloatModel, path: Path, overwrite: bool, target: Target, options: QuantizeOptions
) -> None:
    """Refuse an unusable output now, and not after the model has been quantized."""
    if model.folder is None:
        check_file(path, model.path, overwrite, target)
    else:
        dtype = _expected_dtype(options)
        check_folder_destination(path, model.folder, overwrite, dtype, _layout(target))


def check_folder_export(options: ExportOptions) -> None:
    if chosen := [f"export.{key}" for key in FOR_ONE_FILE if getattr(options, key)]:
        cause = f"With {listing(chosen)}, the folder's library could not load the result."
        raise InputError(f"{cause}\nLeave that out, or give the path of one .onnx file.")


def save_folder(
    folder: ModelFolder,
    models: Mapping[str, ir.Model],
    plans: list[Plan],
    path: Path,
    overwrite: bool,
) -> None:
    layout = _layout(TARGETS[plans[0].target])
    write_folder(folder, models, path, web_dtype(plans), layout, overwrite)


def _layout(target: Target) -> Layout | None:
    return "transformers.js" if target.capabilities.web_layout else None


def _expected_dtype(options: QuantizeOptions) -> Dtype:
    """Foresee `web_dtype` from the settings."""
    if options.has_narrow_weights or options.budget_mb:
        return "q4f16" if options.float_dtype == "float16" else "q4"
    return "fp16" if options.mode == "float" else "q8"
