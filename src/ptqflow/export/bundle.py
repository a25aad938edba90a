"""Write the export folder: the evaluated model, and all that is needed to use and trace it."""

import json
import platform
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ptqflow.core.plan import Plan
from ptqflow.data.facts import DataFacts
from ptqflow.data.files.text import write_yaml
from ptqflow.data.samples import Samples
from ptqflow.export.encryption import key_path, save_encrypted, unwrap_keys
from ptqflow.export.inputs import with_fixed_shapes, with_preprocessing
from ptqflow.export.integer_io import SCALES_KEY, with_integer_io
from ptqflow.export.options import ExportOptions
from ptqflow.export.output import save_folder
from ptqflow.export.privacy import clean_model_config, public_evaluation, public_settings
from ptqflow.folders.folder import ModelFolder
from ptqflow.graph.files import hash_model, load_model, model_files, save_model
from ptqflow.graph.fingerprint import stamp
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.signature import Port, inputs_of, outputs_of
from ptqflow.graph.zipmap import MAPS_KEY
from ptqflow.runtime.session import CPU
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import hash_file, hash_json, write_bytes, write_document, write_json


def write_model(
    folder: Path, model: Path, samples: Samples, options: ExportOptions, evaluation: dict[str, Any]
) -> None:
    """Write the model, with any preprocessing, fixed shapes or encryption that `options` asks for.

    `evaluation` is the content of evaluation.json.
    """
    _check_evaluated([model], evaluation)
    out, shipped = folder / model.name, load_model(model)
    forget_inner_types(shipped)
    if options.fold_preprocessing:
        shipped = stamp(with_preprocessing(shipped, samples.scaling))
    if options.input_shapes:
        shipped = with_fixed_shapes(shipped, options.input_shapes, samples)
    if options.integer_io:
        shipped = with_integer_io(shipped)
        write_json(folder / "scales.json", json.loads(shipped.metadata_props[SCALES_KEY]))
    if password := options.password():
        save_encrypted(shipped, out, password)
        return
    if options.alters_model:
        save_model(shipped, out)
    else:
        # Copy the files, so that exactly the evaluated bytes ship.
        for file in model_files(model):
            shutil.copyfile(file, folder / file.name)
    write_mlmodel(out, evaluation["versions"])


def write_folder(
    out: Path,
    original: ModelFolder,
    quantized: Mapping[str, Path],
    options: ExportOptions,
    evaluation: dict[str, Any],
) -> None:
    """Write the export as a folder like the `original`. `quantized` has each graph's result."""
    paths = {name: folder / "model.onnx" for name, folder in quantized.items()}
    _check_evaluated(list(paths.values()), evaluation)
    models = {name: load_model(path) for name, path in paths.items()}
    for model in models.values():
        forget_inner_types(model)
    save_folder(original, models, list(map(Plan.load, quantized.values())), out, overwrite=True)
    for config in out.rglob("*config.json"):
        clean_model_config(config)
    _write_manifest(out, options, evaluation)


def hash_graphs(paths: Sequence[Path]) -> str:
    hashes = list(map(hash_model, paths))
    return hashes[0] if len(hashes) == 1 else hash_json(hashes)


def _check_evaluated(paths: Sequence[Path], evaluation: dict[str, Any]) -> None:
    if hash_graphs(paths) != evaluation["hashes"]["quantized_model"]:
        cause = f"{listing(paths)} is not the model that was evaluated."
        raise InputError(f"{cause}\nEvaluate it again.")


def is_encrypted(folder: Path) -> bool:
    return key_path(folder / "model.onnx").is_file()


def has_another_password(folder: Path, options: ExportOptions) -> bool:
    """Whether the folder has an encrypted model that the current password does not open."""
    key = key_path(folder / "model.onnx")
    if key.is_file() and (password := options.password()):
        try:
            unwrap_keys(key, password)
        except InputError:
            return True
    return False


def write_description(
    folder: Path, facts: DataFacts, options: ExportOptions, evaluation: dict[str, Any]
) -> None:
    """Write the preprocessing recipe, class names and tokenizer, then a manifest of all files."""
    facts.copy_companions(folder)
    for name in facts.companions:
        clean_model_config(folder / name)
    if facts.recipe:
        # With its preprocessing folded in, the model scales its input, so the recipe must not.
        folded = {"divisor": 1, "mean": [0], "std": [1]} if options.fold_preprocessing else {}
        write_json(folder / "recipe.json", public_settings(facts.recipe.override(folded).to_json()))
    if facts.classes:
        write_bytes(folder / "classes.txt", "\n".join([*facts.classes, ""]).encode())
    _write_manifest(folder, options, evaluation)


def _write_manifest(folder: Path, options: ExportOptions, evaluation: dict[str, Any]) -> None:
    files = {
        file.relative_to(folder).as_posix(): hash_file(file)
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.name != "stage.json"
    }
    public = public_evaluation(evaluation)
    public["parameters"] |= {f"export.{key}": value for key, value in vars(options).items()}
    manifest = {key: public[key] for key in ("hashes", "parameters", "versions", "metrics")}
    write_document(folder, "manifest", {"files": files} | manifest)


def write_mlmodel(model: Path, versions: dict[str, str]) -> None:
    """Write the files that let MLflow load the model. MLflow's writer would alter the model."""
    loaded, python = load_model(model), platform.python_version()
    inputs, outputs = inputs_of(loaded), outputs_of(loaded)
    flavors = {
        "onnx": {"data": model.name, "onnx_version": versions["onnx"], "providers": [CPU]},
        "python_function": {
            "data": model.name,
            "loader_module": "mlflow.onnx",
            "python_version": python,
            "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        },
    }
    content: dict[str, object] = {"flavors": flavors}
    # Only a model whose inputs and outputs are all numeric tensors of known rank gets a signature.
    is_numeric = all(p.shape and p.dtype not in ("object", "str") for p in (*inputs, *outputs))
    if is_numeric and MAPS_KEY not in loaded.metadata_props:
        content["signature"] = {"inputs": _schema(inputs), "outputs": _schema(outputs)}
    write_yaml(model.with_name("MLmodel"), content)

    pins = (f"{name}=={versions[name].split()[0]}" for name in ("onnx", "onnxruntime"))
    packages = ["mlflow", *pins]
    model.with_name("requirements.txt").write_text("\n".join([*packages, ""]), newline="\n")
    pip = {"build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    write_yaml(model.with_name("python_env.yaml"), {"python": python, **pip})
    # MLflow's container needs conda.yaml, even when it installs into a virtualenv.
    dependencies = [f"python={python}", "pip", {"pip": packages}]
    conda = {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}
    write_yaml(model.with_name("conda.yaml"), conda)


def _schema(ports: list[Port]) -> str:
    specs = []
    for port in ports:
        shape = [length if isinstance(length, int) else -1 for length in port.shape or ()]
        tensor = {"dtype": port.dtype, "shape": shape}
        specs.append({"name": port.name, "type": "tensor", "tensor-spec": tensor})
    return json.dumps(specs)
