"""Outputs of class indices are compared by agreement, and other integer outputs by their error."""

import numpy as np
import onnx
import pytest
from nets import Net, run
from onnx import TensorProto

import ptqflow
from ptqflow.evaluation.fidelity import LIMIT_DB, Agreement
from ptqflow.graph.decisions import index_outputs
from ptqflow.graph.files import load_model

ENDS = {
    "argmax": lambda net, classes, scores: classes,
    "bytes": lambda net, classes, scores: net.op("Cast", classes, to=TensorProto.UINT8),
    "floats": lambda net, classes, scores: net.op("Cast", classes, to=TensorProto.FLOAT),
    "labels": lambda net, classes, scores: net.op("Gather", net.ints(*range(0, 800, 100)), classes),
    "offset": lambda net, classes, scores: net.op(
        "Cast", net.op("Add", classes, net.ints(1)), to=TensorProto.UINT8
    ),
    "mask": lambda net, classes, scores: net.op("Greater", scores, net.const(0)),
    "top": lambda net, classes, scores: net.op("TopK", scores, net.ints(1), axis=1, outputs=2)[1],
}


def segmenter(end):
    net = Net()
    scores = net.conv(net.stem(), 8, 8)
    model = net.model(end(net, net.op("ArgMax", scores, axis=1), scores))
    model.graph.output[0].ClearField("type")
    return net, onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("end", ENDS)
def test_indices_count_as_changed_however_far_apart_they_are(end):
    net, model = segmenter(ENDS[end])
    module, feeds = ptqflow.quantize(model, net.feeds(16), effort="fast"), net.feeds(8)
    (expected,), (actual,) = run(model, feeds), run(module.mod, feeds)
    figures = module.evaluate(feeds, latency_runs=1)
    (entry,) = figures["outputs"].values()
    others = 1 - np.bincount(np.int64(expected)).max() / actual.size
    assert entry["agreement"] == pytest.approx(100 * np.mean(expected == actual), abs=1e-3)
    assert figures["sqnr_db"] == pytest.approx(
        20 * np.log10(others / np.mean(expected != actual)), 1e-4
    )


@pytest.mark.parametrize("dtype", [TensorProto.UINT8, TensorProto.INT32])
def test_levels_that_are_cast_to_integers_are_not_indices(dtype):
    _, model = segmenter(lambda net, _, scores: net.op("Cast", net.op("Abs", scores), to=dtype))
    assert not index_outputs(load_model(model).graph)


def levels(net, _, scores):
    return net.op("Cast", net.op("Mul", scores, net.const(640)), to=TensorProto.INT64)


def clipped_levels(net, classes, scores):
    return net.op("Max", levels(net, classes, scores), net.ints(0))


def count(net, _, scores):
    return net.op("ReduceSum", net.op("Cast", net.op("Greater", scores, net.const(0)), to=7))


def class_beside_scores(net, classes, scores):
    return net.op("Concat", net.op("Cast", classes, to=TensorProto.FLOAT), scores, axis=1)


@pytest.mark.parametrize("end", [clipped_levels, count, class_beside_scores])
def test_outputs_that_hold_quantities_are_not_indices(end):
    assert not index_outputs(load_model(segmenter(end)[1]).graph)


def test_giving_the_commonest_class_everywhere_is_0_db_however_common_it_is():
    expected = np.int64([0] * 990 + [7] * 10)
    assert Agreement.between(expected, np.zeros_like(expected)).sqnr_db == 0
    assert Agreement.between(expected, expected).sqnr_db == LIMIT_DB


def test_an_index_may_be_a_scalar():
    assert Agreement.between(np.array(3), np.array(3)).cosine == 1
    assert Agreement.between(np.array(True), np.array(False)).cosine == 0


def test_a_missing_index_is_a_changed_one_even_if_it_was_0():
    assert Agreement.between(np.int64([3, 4, 0, 0]), np.int64([3, 4])).cosine == 0.5
    assert Agreement.between(np.int64([]), np.int64([])).cosine == 1
