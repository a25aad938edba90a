"""The files that each release made."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import initializers
from released import make

RELEASES = {name: Path(__file__).parent / name for name in ("0.1.0", "0.2.0")}
FROZEN = RELEASES["0.1.0"]
ALL_PLANS = [
    pytest.param(folder, id=f"{name}-{folder.name}")
    for name, release in RELEASES.items()
    for folder in sorted((release / "plans").iterdir())
]
PLANS = sorted(folder.name for folder in (FROZEN / "plans").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def float_model(plan, release=FROZEN):
    return onnx.load(release / f"{make.PLANS[plan][0]}.onnx")


def unpack_project(folder, release=FROZEN):
    with zipfile.ZipFile(release / "project.zip") as archive:
        archive.extractall(folder)
    return folder


def assert_same_model(got, wanted):
    """Compare the nodes and the weights exactly. Nothing is run, so the CPU does not matter."""
    assert list(got.graph.node) == list(wanted.graph.node)
    assert [port.name for port in got.graph.input] == [port.name for port in wanted.graph.input]
    assert list(got.opset_import) == list(wanted.opset_import)
    ours, theirs = initializers(got), initializers(wanted)
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array, name, strict=True)
