"""Ship a target's own kind of file, such as a .tflite, in place of the Q/DQ model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.data.samples import Samples
from ptqflow.export.inputs import with_fixed_shapes
from ptqflow.export.options import ExportOptions
from ptqflow.folders.source import FloatModel
from ptqflow.graph.files import check_destination, load_model
from ptqflow.graph.shapes import Shape, with_input_shapes
from ptqflow.graph.signature import inputs_of
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_bytes


def target_named_by(path: Path) -> str | None:
    """The target that a file's ending asks for, if it is that of a package."""
    backends = ((name, target.backend) for name, target in TARGETS.items())
    return next((n for n, b in backends if b.ships_package and b.suffix == path.suffix), None)


def check_file(path: Path, source: Path | None, overwrite: bool, target: Target) -> None:
    """Refuse a name that does not suit the target, or whose files are in the way."""
    if (needed := target_named_by(path)) not in (None, target.name):
        cause = f"Only target {needed} gives a {path.suffix} file, and the target is {target.name}."
        raise InputError(f"{cause}\nChoose target {needed}, or a name that ends in .onnx.")
    companions = [Path(f"{path}{ending}") for ending in target.backend.companions]
    check_destination(path, source, overwrite, companions, target.backend.suffix)


def refuse_options(target: Target, options: Mapping[str, object]) -> None:
    """Refuse those of these options for ONNX files that are set."""
    if chosen := [key for key, value in options.items() if value]:
        cause = f"Target {target.name} ships an all-integer {target.backend.suffix} file"
        raise InputError(f"{cause}, which takes no {listing(chosen)}.\nLeave that out.")


def _check_options(target: Target, options: ExportOptions) -> None:
    keys = "encrypt", "fold_preprocessing"
    refuse_options(target, {f"export.{key}": getattr(options, key) for key in keys})


def check_package(model: FloatModel, target: Target, options: ExportOptions) -> None:
    """Refuse now what the file cannot hold. The pipeline's calibration does not know the target."""
    if model.folder:
        cause = f"Target {target.name} takes a single graph, and this is an export folder."
        raise InputError(f"{cause}\nGive the path of one .onnx file.")
    _check_options(target, options)
    shapes = options.input_shapes
    entry = with_input_shapes(model.entry, shapes) if shapes else model.entry
    if not has_free_sizes(entry):  # Otherwise the check needs samples, and the quantizer makes it.
        target.backend.check_model(normalize(entry), None)


def has_free_sizes(model: ir.Model) -> bool:
    """A free batch axis does not count, since it becomes 1."""
    shapes = [port.shape for port in inputs_of(model)]
    return any(shape is None or any(isinstance(n, str) for n in shape[1:]) for shape in shapes)


def check_one_size(target: Target, samples: Samples) -> None:
    """Without export.input_shapes, the samples must show which size to fix."""
    if (count := len({str([shape[1:] for shape in by.values()]) for by in samples.shapes})) > 1:
        cause = f"A {target.backend.suffix} file has one size, and the samples have {count}."
        raise InputError(f"{cause}\nSet export.input_shapes, or give samples of one size.")


def save_package(
    model: ir.Model, path: Path, target: Target, samples: Samples | None, shapes: Sequence[Shape]
) -> str:
    """Write the file and its description. Return the instructions for using it."""
    model = with_fixed_shapes(model, shapes, samples) if shapes else model
    return target.backend.package(model, samples).save(path, samples.scaling if samples else None)


def write_package(
    folder: Path, model: Path, target: Target, samples: Samples, options: ExportOptions
) -> None:
    """Add the file to the pipeline's export, with its instructions as the README."""
    _check_options(target, options)
    path = folder / f"model{target.backend.suffix}"
    text = save_package(load_model(model), path, target, samples, options.input_shapes)
    Path(f"{path}.md").unlink()
    opening = f"Ship {path.name}. {model.name} only simulates it, and is what MLflow serves."
    write_bytes(folder / "README.md", f"# {path.name}\n\n{opening}\n\n{text}".encode())
