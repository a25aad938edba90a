"""A folder with the evaluated model and all that is needed to use and trace it."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.base.files import hash_file, write_document, write_json
from ptqflow.data.splits import DataFacts
from ptqflow.graph.files import hash_model, model_files


def write_bundle(folder: Path, model: Path, facts: DataFacts, evaluation: dict[str, Any]) -> None:
    """`evaluation` holds the model's hashes, its parameters, versions and metrics."""
    for file in model_files(model):
        shutil.copyfile(file, folder / file.name)
    if hash_model(folder / model.name) != evaluation["hashes"]["quantized_model"]:
        raise InputError(
            f"{model} is not the model that was evaluated.\nRun the evaluate stage again."
        )
    if facts.recipe:
        write_json(folder / "recipe.json", dataclasses.asdict(facts.recipe))
    if facts.classes:
        (folder / "classes.txt").write_text(
            "\n".join(facts.classes) + "\n", encoding="utf-8", newline="\n"
        )
    files = {
        file.name: hash_file(file) for file in sorted(folder.iterdir()) if file.name != "stage.json"
    }
    write_document(folder, "manifest", {"files": files} | evaluation)
