"""What release 0.1.0 stored opens whole."""

import json

import numpy as np
import onnx
import pytest
from nets import run, sqnr
from released.frozen import FROZEN, PLANS, assert_same_model, float_model, unpack_project
from released.models import other_tensors

import ptqflow
from ptqflow import engine
from ptqflow.base.files import hash_file, read_document
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.graph.files import to_proto
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.tasks.classification import Classification


@pytest.mark.parametrize("plan", PLANS)
def test_a_plan_gives_the_model_that_the_release_gave(plan):
    folder, model = FROZEN / "plans" / plan, float_model(plan)
    module = ptqflow.recover(model, folder)
    assert_same_model(module.mod, onnx.load(folder / "model.onnx"))
    module.set_tensors(other_tensors(model))
    assert_same_model(module.mod, onnx.load(folder / "after_set_tensors.onnx"))


def test_the_plans_hold_every_kind_of_rescale():
    entries = [entry for plan in PLANS for entry in Plan.load(FROZEN / "plans" / plan).rescales]
    assert {(entry["technique"], entry["folded"]) for entry in entries} == {
        ("equalize", True),
        ("equalize", False),
        ("smooth", True),
        ("smooth", False),
        ("level tokens", False),
    }


def test_samples_keep_their_names_labels_and_values():
    samples, colours = Samples.open(FROZEN / "samples"), ("blue", "green", "red")
    assert sorted(samples.names) == [f"{name}/{n}.png" for name in colours for n in range(8)]
    for batch in samples:
        (label,), x = batch.labels, batch.feed["x"]
        assert batch.names[0].startswith(colours[label])
        assert (x.shape, x.dtype) == ((1, 3, 12, 12), np.float32)
        pixel = np.where(np.arange(3) == 2 - label, 220, 40)
        np.testing.assert_allclose(x.mean((0, 2, 3)), pixel / 127.5 - 1, atol=0.03)


def test_statistics_describe_their_model_and_still_quantize_it(tmp_path):
    calibration, samples = Calibration.load(FROZEN / "statistics"), Samples.open(FROZEN / "samples")
    original, feeds = unpack_project(tmp_path) / "colours.onnx", [batch.feed for batch in samples]
    (logits,), measured = run(original, feeds), calibration.statistics["head_0"]
    assert (measured.runs, measured.size) == (24, 3)
    assert (measured.minimum, measured.maximum, measured.sum_of_maxima) == pytest.approx(
        (logits.min(), logits.max(), logits.reshape(24, 3).max(1).sum()), rel=1e-4
    )
    centres, counts = measured.occupied()
    np.testing.assert_allclose(np.repeat(centres, counts.astype(int)), np.sort(logits), atol=1e-3)
    result = engine.quantize_calibrated(
        calibration, samples, None, "x86", QuantizeOptions(), Classification()
    )
    assert sqnr(original, to_proto(result.model), feeds) > 30
    result.plan.save(tmp_path)
    assert_same_model(ptqflow.recover(original, tmp_path).mod, to_proto(result.model))


def test_a_manifest_names_its_files():
    manifest = read_document(folder := FROZEN / "export", "manifest")
    others = [file for file in folder.iterdir() if file.name != "manifest.json"]
    assert manifest["files"] == {file.name: hash_file(file) for file in others}
    assert manifest["hashes"]["quantized_model"] == manifest["files"]["model.onnx"]
    assert (manifest["metrics"]["top1"], manifest["parameters"]["target"]) == (100, "x86")


def test_an_encrypted_model_opens_with_its_password():
    opened = ptqflow.load_encrypted(FROZEN / "encrypted.onnx", "released")
    assert_same_model(opened, onnx.load(FROZEN / "plans/static/model.onnx"))


@pytest.mark.parametrize(
    ("kind", "name", "stored"),
    [(Calibration, "statistics", "statistics"), *((Plan, "plan", f"plans/{p}") for p in PLANS)],
)
def test_saving_again_gives_the_released_layout(kind, name, stored, tmp_path):
    kind.load(FROZEN / stored).save(tmp_path)
    ours, theirs = (
        json.loads((f / f"{name}.json").read_text()) for f in (tmp_path, FROZEN / stored)
    )
    assert ours == theirs
    (arrays,) = (FROZEN / stored).glob("*.npz")
    with np.load(tmp_path / arrays.name) as ours, np.load(arrays) as theirs:
        np.testing.assert_equal(dict(ours), dict(theirs))
