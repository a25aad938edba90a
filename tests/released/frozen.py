"""The files that release 0.1.0 made."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
from nets import initializers

FROZEN = Path(__file__).parent / "0.1.0"
# The float model of each plan.
PLANS = {
    "static": "cnn",
    "npu": "cnn",
    "qoperator": "cnn",
    "tokens": "transformer",
    "dynamic": "transformer",
    "int4": "transformer",
    "no_data": "recurrent",
}


def float_model(plan):
    return onnx.load(FROZEN / f"{PLANS[plan]}.onnx")


def unpack_project(folder):
    with zipfile.ZipFile(FROZEN / "project.zip") as archive:
        archive.extractall(folder)
    return folder


def assert_same_model(got, wanted):
    """Node for node and bit for bit, so no CPU's arithmetic has a say."""
    assert list(got.graph.node) == list(wanted.graph.node)
    assert list(got.opset_import) == list(wanted.opset_import)
    ours, theirs = initializers(got), initializers(wanted)
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array, name, strict=True)
