import dataclasses
import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from nets import EXAMPLE, Net
from PIL import Image

from ptqflow import CalibrationReader
from ptqflow.data.facts import DataFacts
from ptqflow.data.files.text import read_yaml
from ptqflow.data.recipe import Recipe
from ptqflow.export.bundle import write_description, write_mlmodel
from ptqflow.export.options import ExportOptions

VERSIONS = {"onnx": "1.20.0", "onnxruntime": "1.32.0 (a build)"}
# The manifest stores the settings under their field names, so these may not be renamed.
RELEASED_SETTINGS = """max_drop min_sqnr_db fold_preprocessing encrypt tensorrt_tables
tensorrt_version horizon horizon_march register max_runtime_gap_db input_shapes
context_binary""".split()


def test_the_manifest_has_version_1s_keys_and_every_setting(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"model")
    evaluation = {
        "hashes": {"float_model": "ab"},
        "parameters": {"target": "x86"},
        "versions": VERSIONS,
        "metrics": {"top1": 90.0},
    }
    options = ExportOptions(1.5, 12.0, True, False, False, 8601, True, "bernoulli2", "shop")
    facts = DataFacts(recipe=None)
    write_description(tmp_path, facts, options, evaluation | {"scratch": 1})
    settings = {f"export.{key}": value for key, value in dataclasses.asdict(options).items()}
    settings["export.input_shapes"] = []
    assert {f"export.{key}" for key in RELEASED_SETTINGS} <= settings.keys()
    assert list(json.loads((tmp_path / "manifest.json").read_text()).items()) == [
        ("format", "ptqflow-manifest"),
        ("format_version", 1),
        ("files", {"model.onnx": hashlib.sha256(b"model").hexdigest()}),
        ("hashes", {"float_model": "ab"}),
        ("parameters", {"target": "x86"} | settings),
        ("versions", VERSIONS),
        ("metrics", {"top1": 90.0}),
    ]


@pytest.mark.parametrize("manager", ["virtualenv", "conda"])
def test_mlflows_container_finds_its_environment(manager, tmp_path, monkeypatch):
    """The step of `build-docker` that reads the export, without the installs that it starts."""
    from mlflow.models import container

    write_mlmodel(tmp_path / shutil.copy(EXAMPLE, tmp_path / "model.onnx"), VERSIONS)
    read = []
    for name, stand_in in {
        "MODEL_PATH": str(tmp_path),
        "os": SimpleNamespace(
            path=container.os.path, makedirs=lambda *_: None, symlink=lambda *_: None
        ),
        "shutil": SimpleNamespace(copy2=lambda file, _: read.append(read_yaml(tmp_path / file))),
        "Popen": lambda _: SimpleNamespace(wait=lambda: 0),
        "_get_or_create_virtualenv": lambda *_, **__: "source activate",
    }.items():
        monkeypatch.setattr(container, name, stand_in)
    assert container._install_model_dependencies_to_env(str(tmp_path), manager)
    packages = ["mlflow", "onnx==1.20.0", "onnxruntime==1.32.0"]
    python = read_yaml(tmp_path / "python_env.yaml")["python"]
    assert read[0]["dependencies"] == [f"python={python}", "pip", {"pip": packages}]
    assert (tmp_path / "requirements.txt").read_text().split() == packages


@pytest.mark.parametrize("bits", [None, 12])
def test_the_recipe_has_its_bit_depth_or_null(bits, tmp_path):
    evaluation = {key: {} for key in ("hashes", "parameters", "versions", "metrics")}
    facts = DataFacts(recipe=Recipe(bit_depth=bits))
    write_description(tmp_path, facts, ExportOptions(), evaluation)
    written = json.loads((tmp_path / "recipe.json").read_text())
    assert written["bit_depth"] == bits and written["divisor"] == 255


@pytest.mark.parametrize(("bits", "dtype"), [(None, np.uint8), (12, np.uint16), (16, np.uint16)])
def test_a_folded_models_recipe_gives_the_files_own_levels(bits, dtype, tmp_path, warnings_of):
    levels = np.random.default_rng(0).integers(2 ** (bits or 8), size=(12, 12), dtype=dtype)
    Image.fromarray(levels).save(tmp_path / "a.png")
    evaluation = {key: {} for key in ("hashes", "parameters", "versions", "metrics")}
    recipe = Recipe(color="grey", mean=(0.3,), std=(0.2,), bit_depth=bits)
    facts = DataFacts(recipe=recipe)
    write_description(tmp_path, facts, ExportOptions(fold_preprocessing=True), evaluation)
    net = Net((1, 12, 12), dtype=dtype)
    model = net.model(net.op("Identity", net.x))
    (feed,) = CalibrationReader(model, [tmp_path / "a.png"], str(tmp_path / "recipe.json"))
    np.testing.assert_array_equal(feed["x"][0, 0], levels)
    assert not warnings_of()
