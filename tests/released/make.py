"""Freeze what a release stores, in a folder named after its version.

    PYTHONPATH=RELEASE/src:tests python tests/released/make.py

RELEASE is a checkout of the release. Its folder is made once, and never changed afterwards.
"""

import importlib.metadata
import json
import platform
import shutil
import tempfile
import zipfile
from pathlib import Path

import nets
import numpy as np
import onnx
from chip_nets import FP8, MIXED
from PIL import Image
from projects import EVALUATE, Project
from released import models

import ptqflow

INT4 = {"mode": "weights", "weight_dtype": "int4"}
CHIPS = ("npu", "qnn", "rknn", "openvino", "tensorrt")
PLANS = {
    "static": ("cnn", {}),
    **{target: ("cnn", {"target": target}) for target in (*CHIPS, "x86-vnni", "openvino-vnni")},
    "arm64": ("cnn", {"target": "arm64"}),
    "qnn_mixed": ("cnn", {"target": "qnn", **MIXED}),
    "qoperator": ("cnn", {"format": "qoperator"}),
    "int16": ("cnn", {"activation_dtype": "int16"}),
    "float8": ("cnn", {"target": "tensorrt", **FP8}),
    "float16": ("cnn", {"mode": "float", "float_dtype": "float16"}),
    "tokens": ("transformer", {"mode": "static"}),
    "dynamic": ("transformer", {"mode": "dynamic"}),
    "int4": ("transformer", INT4),
    **{f"masked_{target}": ("masked", {"target": target}) for target in CHIPS},
    "no_data": ("recurrent", {"mode": "dynamic"}),
    "subgraphs": ("subgraphs", {}),
    "pinned": ("subgraphs", {"pin": {"rate": 16}}),
    "tied": ("tied", {}),
    "constant": ("tied", {"operators": [{"match": "positions", "mode": "weights"}]}),
    "tied_int4": ("tied", INT4),
    "states": ("streaming", {"states": {"next_0": "state"}}),
    "fused": ("fused", {}),
}
PASSWORD = "released"
COLOURS = {"blue": (40, 40, 220), "green": (40, 220, 40), "red": (220, 40, 40)}
RESULTS = {
    "build/prepared/calibration": "samples",
    "build/calibrated": "statistics",
    "models/export": "export",
}


def freeze_plans(out):
    for name in {name for name, _ in PLANS.values()}:
        onnx.save(getattr(models, name)(), out / f"{name}.onnx")
    for plan, (name, options) in PLANS.items():
        model, folder = onnx.load(out / f"{name}.onnx"), out / "plans" / plan
        data = None if plan == "no_data" else models.feeds(name, 32)
        if "pin" in options:
            data = [{"x": feed["x"]} for feed in data]
        module = ptqflow.quantize(model, data, min_sqnr_db=None, **options)
        module.save_plan(folder)
        module.export(folder / "model.onnx")
        if plan == "static":
            module.export(out / "encrypted.onnx", encrypt_password=PASSWORD)
        module.set_tensors(models.other_tensors(model))
        module.export(folder / "after_set_tensors.onnx")


def draw_pictures(root):
    rng, drawn = np.random.default_rng(0), []
    for split in ("calibration", "evaluation"):
        for name, colour in COLOURS.items():
            (folder := root / "data" / split / name).mkdir(parents=True)
            for number in range(8):
                drawn.append(np.uint8(rng.normal(colour, 10, (12, 12, 3)).clip(0, 255)))
                Image.fromarray(drawn[-1]).save(folder / f"{number}.png")
    return np.array(drawn[:24]), np.arange(24) // 8


def colour_classifier(pictures, labels):
    """The CNN, with a last layer that is fitted to the pictures."""
    model = models.cnn()
    *_, transpose, head = model.graph.node
    probe = onnx.utils.Extractor(model).extract_model(["x"], [head.input[0]])
    x = np.float32(pictures.transpose(0, 3, 1, 2) / 127.5 - 1)
    features = nets.run(probe, [{"x": x}])[0].reshape(len(x), -1)
    mean = features.mean(0)
    weight = np.linalg.lstsq(features - mean, np.eye(3)[labels], rcond=0.05)[0]
    fitted = {transpose.input[0]: 2 * weight.T, head.input[2]: -mean @ weight}
    for tensor in model.graph.initializer:
        if tensor.name in fitted:
            array = np.float32(fitted[tensor.name])
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model


def freeze_project(out, root):
    onnx.save(colour_classifier(*draw_pictures(root)), root / "colours.onnx")
    project = Project(root, Path(ptqflow.__file__).parent.parent)
    data = "--calibration data/calibration --evaluation data/evaluation --recipe vit"
    project.run("ptqflow", "init", "--model", "colours.onnx", *data.split())
    # An archive, so that no formatter, test runner or DVC takes its files for this project's.
    with zipfile.ZipFile(out / "project.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in project.run("git", "ls-files", "-co", "--exclude-standard").splitlines():
            archive.writestr(zipfile.ZipInfo(name), (root / name).read_bytes(), archive.compression)
    project.edit("params.yaml", "enabled: true", "enabled: false")
    project.repro()
    for result, name in RESULTS.items():
        shutil.copytree(root / result, out / name, ignore=shutil.ignore_patterns("stage.json"))
    # The last point fails, since int4 needs mode weights.
    points = "quantize.mode=weights,static", "quantize.weight_dtype=int8,int4"
    project.run(*EVALUATE, "-m", *points, ok=False)
    project.run("ptqflow", "profile", "-o", out / "times.json")
    for file in project.sweep().glob("*/point.json"):
        text = file.read_text().replace(json.dumps(platform.node()), '"elsewhere"')
        (folder := out / "sweep" / file.parent.name).mkdir(parents=True)
        (folder / file.name).write_text(text)


if __name__ == "__main__":
    (frozen := Path(__file__).parent / importlib.metadata.version("ptqflow")).mkdir()
    freeze_plans(frozen)
    with tempfile.TemporaryDirectory() as scratch:
        freeze_project(frozen, Path(scratch, "project"))
