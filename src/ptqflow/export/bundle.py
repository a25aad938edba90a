"""Write the export folder: the evaluated model, and all that is needed to use and trace it."""

import shutil
from pathlib import Path
from typing import Any

from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.export.encryption import key_path, save_encrypted, unwrap_keys
from ptqflow.export.mlmodel import write_mlmodel
from ptqflow.export.options import ExportOptions
from ptqflow.export.pixels import with_preprocessing
from ptqflow.export.privacy import clean_model_config, public_evaluation, public_settings
from ptqflow.export.shapes import with_fixed_shapes
from ptqflow.graph.files import hash_model, load_model, model_files, save_model
from ptqflow.graph.fingerprint import stamp
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import hash_file, write_document, write_json


def write_model(
    folder: Path, model: Path, samples: Samples, options: ExportOptions, evaluation: dict[str, Any]
) -> None:
    """Write the model, folded, fixed or encrypted as asked. `evaluation` is evaluation.json."""
    if hash_model(model) != evaluation["hashes"]["quantized_model"]:
        raise InputError(
            f"{model} is not the model that was evaluated.\nRun the evaluate stage again."
        )
    out, shipped = folder / model.name, load_model(model)
    forget_inner_types(shipped)
    if options.fold_preprocessing:
        shipped = stamp(with_preprocessing(shipped, samples.scaling))
    if options.input_shapes:
        shipped = with_fixed_shapes(shipped, options.input_shapes, samples)
    if password := options.password():
        save_encrypted(shipped, out, password)
        return
    if options.fold_preprocessing or options.input_shapes:
        save_model(shipped, out)
    else:
        # Copy the files, so that exactly the evaluated bytes ship.
        for file in model_files(model):
            shutil.copyfile(file, folder / file.name)
    write_mlmodel(out, evaluation["versions"])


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
    """Write the recipe, the class names and the tokenizer, then the manifest of all files."""
    facts.copy_companions(folder)
    for name in facts.companions:
        clean_model_config(folder / name)
    if facts.recipe:
        # A folded model scales its input itself, so its recipe must not.
        folded = {"divisor": 1, "mean": [0], "std": [1]} if options.fold_preprocessing else {}
        write_json(folder / "recipe.json", public_settings(facts.recipe.override(folded).to_json()))
    if facts.classes:
        (folder / "classes.txt").write_text(
            "\n".join(facts.classes) + "\n", encoding="utf-8", newline="\n"
        )
    files = {
        file.relative_to(folder).as_posix(): hash_file(file)
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file.name != "stage.json"
    }
    public = public_evaluation(evaluation)
    settings = {f"export.{key}": value for key, value in vars(options).items()}
    manifest = {
        "files": files,
        "hashes": public["hashes"],
        "parameters": public["parameters"] | settings,
        "versions": public["versions"],
        "metrics": public["metrics"],
    }
    write_document(folder, "manifest", manifest)
