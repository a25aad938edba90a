"""What a release stored opens whole."""

import copy
import json

import numpy as np
import onnx
import pytest
from nets import run, sqnr
from released.frozen import (
    ALL_PLANS,
    RELEASES,
    assert_same_model,
    each_release,
    float_model,
    unpack_project,
)
from released.models import other_tensors

import ptqflow
from ptqflow.calibration.collect import with_sensitivities
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.core.time_table import TimeTable
from ptqflow.data.samples import Samples
from ptqflow.graph.files import to_proto
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.main import quantize_model
from ptqflow.utils.files import hash_file, read_arrays, read_document


@pytest.mark.parametrize("folder", ALL_PLANS)
def test_a_plan_gives_the_model_that_the_release_gave(folder):
    model = float_model(folder.name, folder.parents[1])
    module = ptqflow.recover(model, folder)
    assert_same_model(as_released(module.mod), onnx.load(folder / "model.onnx"))
    module.set_tensors(other_tensors(model))
    assert_same_model(as_released(module.mod), onnx.load(folder / "after_set_tensors.onnx"))


def as_released(model):
    """Remove the Identity before each MatMulNBits with expanded scales.

    Release 0.2.0 did not write it, so its model gives noise if ONNX Runtime's optimizer is off.
    """
    model = copy.deepcopy(model)
    producers = {node.output[0]: node for node in model.graph.node}
    for node in [node for node in model.graph.node if node.op_type == "MatMulNBits"]:
        if node.input[2] in producers:
            identity = producers[node.input[1]]
            node.input[1] = identity.input[0]
            model.graph.node.remove(identity)
    return model


def test_the_plans_hold_every_target_and_every_part_of_format_2():
    plans = list(map(Plan.load, (RELEASES["0.2.0"] / "plans").iterdir()))
    assert len({plan.target for plan in plans}) == 9
    for part in ("tensor_qparams16", "ties", "block_kernels", "subgraphs"):
        assert any(getattr(plan, part) for plan in plans), part
    assert {key for plan in plans for key in plan.feeding} == {"pin", "states"}
    assert any("positions/1" in plan.layers for plan in plans)


@each_release
def test_the_plans_hold_every_kind_of_rescale(release):
    entries = [e for folder in (release / "plans").iterdir() for e in Plan.load(folder).rescales]
    assert {(entry["technique"], entry["folded"]) for entry in entries} == {
        ("equalize", True),
        ("equalize", False),
        ("smooth", True),
        ("smooth", False),
        ("level tokens", False),
    }


@each_release
def test_samples_keep_their_names_labels_and_values(release):
    samples, colours = Samples.open(release / "samples"), ("blue", "green", "red")
    assert sorted(samples.names) == [f"{name}/{n}.png" for name in colours for n in range(8)]
    for batch in samples:
        (label,), x = batch.labels, batch.feed["x"]
        assert batch.names[0].startswith(colours[label])
        assert (x.shape, x.dtype) == ((1, 3, 12, 12), np.float32)
        pixel = np.where(np.arange(3) == 2 - label, 220, 40)
        np.testing.assert_allclose(x.mean((0, 2, 3)), pixel / 127.5 - 1, atol=0.03)


@each_release
def test_statistics_describe_their_model_and_still_quantize_it(release, tmp_path):
    calibration, samples = (
        Calibration.load(release / "statistics"),
        Samples.open(release / "samples"),
    )
    original, feeds = (
        unpack_project(tmp_path, release) / "colours.onnx",
        [batch.feed for batch in samples],
    )
    (logits,), measured = run(original, feeds), calibration.statistics["head_0"]
    assert (measured.runs, measured.size) == (24, 3)
    assert (measured.minimum, measured.maximum, measured.sum_of_maxima) == pytest.approx(
        (logits.min(), logits.max(), logits.reshape(24, 3).max(1).sum()), rel=1e-4
    )
    centres, counts = measured.occupied()
    np.testing.assert_allclose(np.repeat(centres, counts.astype(int)), np.sort(logits), atol=1e-3)
    graph = Graph(
        calibration.model, QuantizeOptions(), samples, runs=FloatRuns(calibration, samples)
    )
    (result,) = quantize_model({"model": graph}, "x86").values()
    assert sqnr(original, to_proto(result.model), feeds) > 30
    result.plan.save(tmp_path)
    recovered = ptqflow.recover(original, tmp_path).mod
    assert sqnr(to_proto(result.model), recovered, feeds) > 100
    # With the statistics of 0.2.0, a hard-swish is quantized. Its 1/6 is a float32 in the stored
    # model and a double in the recovered one, which changes the last bit of one scale.
    if release.name == "0.1.0":
        assert_same_model(recovered, to_proto(result.model))


@each_release
def test_a_manifest_names_its_files(release):
    manifest = read_document(folder := release / "export", "manifest")
    others = [file for file in folder.iterdir() if file.name != "manifest.json"]
    assert manifest["files"] == {file.name: hash_file(file) for file in others}
    assert manifest["hashes"]["quantized_model"] == manifest["files"]["model.onnx"]
    assert (manifest["metrics"]["top1"], manifest["parameters"]["target"]) == (100, "x86")


@each_release
def test_an_encrypted_model_opens_with_its_password(release):
    opened = ptqflow.load_encrypted(release / "encrypted.onnx", "released")
    assert_same_model(opened, onnx.load(release / "plans/static/model.onnx"))


def test_a_time_table_keeps_its_rates():
    path = RELEASES["0.2.0"] / "times.json"
    table, rates = TimeTable.load(path), json.loads(path.read_text())["nanoseconds"]
    assert {name: getattr(table, name) for name in rates} == rates
    assert (table.pool_float, table.span) == (rates["depthwise_float"], 0)


@each_release
def test_saving_statistics_again_keeps_their_content_and_adds_what_was_missing(release, tmp_path):
    stored, samples = release / "statistics", Samples.open(release / "samples")
    with_sensitivities(Calibration.load(stored), samples).save(tmp_path)
    rescaling = {"equalize": "auto", "smooth": "auto", "smooth_alpha": None}
    expected = {"rescaling": rescaling, "proposals": []} | read_document(stored, "statistics")
    assert read_document(tmp_path, "statistics") == expected
    assert Calibration.load(tmp_path).sensitivities.weights
    for file in stored.glob("*.npz"):
        np.testing.assert_equal(read_arrays(tmp_path / file.name), read_arrays(file))


@pytest.mark.parametrize("stored", ALL_PLANS)
def test_saving_a_plan_again_gives_format_3_with_the_same_content(stored, tmp_path):
    Plan.load(stored).save(tmp_path)
    ours, theirs = read_document(tmp_path, "plan"), read_document(stored, "plan")
    assert (ours["format_version"], ours["arrays_sha256"]) == (3, hash_file(tmp_path / "plan.npz"))
    del theirs["format"], theirs["format_version"]
    assert nested(ours["graphs"], "main") == theirs
    np.testing.assert_equal(
        read_arrays(tmp_path / "plan.npz"), read_arrays(stored / "plan.npz") | {"format_version": 3}
    )


def nested(graphs, key):
    """Lay out a graph of format 3 as formats 1 and 2 did."""
    graph = {name: value for name, value in graphs[key].items() if name != "array_prefix"}
    if "bodies" in graph:
        graph["bodies"] = {name: nested(graphs, child) for name, child in graph["bodies"].items()}
    return graph
