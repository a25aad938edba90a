"""Models in which row n of the float and of the quantized run need not be the same thing."""

import numpy as np
import pytest
from nets import ALL_STATIC, Net, decibels, session
from onnx import TensorProto

import ptqflow
from ptqflow.graph.decisions import downstream_of_decisions
from ptqflow.graph.files import load_model
from ptqflow.quantizer.refinement import sequence, solve
from ptqflow.quantizer.selection import trials


def top_k(net, scores):
    return net.op("TopK", scores, net.ints(60), outputs=2)[1]


def over_a_threshold(net, scores):
    found = net.op("NonZero", net.op("Greater", scores, net.op("ReduceMean", scores)))
    return net.op("Reshape", found, net.ints(-1))


def a_predicted_length(net, scores):
    """Its rows are counted from the end, so that another length shifts them all."""
    length = net.op(
        "Mul", net.op("Abs", net.op("Gather", scores, net.const(7, np.int64))), net.const(2000)
    )
    length = net.op("Mod", net.op("Cast", length, to=TensorProto.INT64), net.const(4, np.int64))
    start = net.op("Add", length, net.const(100, np.int64))
    return net.op("Range", start, net.const(0, np.int64), net.const(-1, np.int64))


@pytest.mark.parametrize("select", [top_k, over_a_threshold, a_predicted_length])
def test_layers_downstream_of_a_decision_are_refined_on_their_own_rows(select, monkeypatch):
    monkeypatch.setattr(trials, "_keep_or_undo_refinement", lambda _, refined: refined)
    net = Net(batch=1)
    features = net.op("Relu", net.conv(net.stem(32), 32, 32))
    kept = select(net, net.op("Reshape", net.conv(features, 32, 1), net.ints(-1)))
    rows = net.op("Transpose", net.op("Reshape", features, net.ints(32, -1)))
    y = net.linear(net.op("Relu", net.linear(net.op("Gather", rows, kept), 32, 64)), 64, 8)
    places = net.op("Unsqueeze", kept, net.ints(1))
    model = net.model(net.op("ScatterND", net.const(np.zeros((144, 8))), places, y))
    feeds, unseen = net.feeds(32), net.feeds(8)

    def fidelity(effort):
        pair = model, ptqflow.quantize(model, feeds, effort=effort, min_sqnr_db=None).mod
        wanted, got = (np.vstack([s.run(None, f)[0] for f in unseen]) for s in map(session, pair))
        both = wanted.any(1) & got.any(1)
        return decibels(wanted[both], got[both])

    assert fidelity("standard") > max(fidelity("fast"), 30)


def second_stage():
    """A Conv and a Gemm on the bright channels of an image, of which there may be none."""
    net = Net((8, 6, 6), batch=1)
    brightness = net.op("ReduceMean", net.x, axes=[0, 2, 3], keepdims=0)
    kept = net.op("Greater", brightness, net.const(0))
    crops = net.op("Compress", net.op("Transpose", net.x, perm=[1, 0, 2, 3]), kept, axis=0)
    y = net.op("Flatten", net.op("Relu", net.conv(net.op("Relu", net.conv(crops, 1, 16)), 16, 16)))
    return net, net.model(net.op("Gemm", y, net.normal(576, 8, spread=0.04), net.normal(8)))


@pytest.mark.parametrize("target", ["x86", "npu"])
def test_samples_with_no_detections(target):
    net, model = second_stage()
    bright = [np.float32(np.arange(8) < n % 3)[:, None, None] - 0.5 for n in range(32)]
    feeds = [{"x": feed["x"] + shift} for feed, shift in zip(net.feeds(32), bright, strict=True)]
    module = ptqflow.quantize(model, feeds, target=target)
    assert session(module.mod).run(None, feeds[0])[0].shape == (0, 8)
    figures = module.evaluate(feeds[:9], latency_runs=1)
    assert figures["sqnr_db"] > 25 and figures["changed_length"] == 0


def test_changed_lengths_are_counted_and_reported(warnings_of):
    net = Net(batch=1)
    scores = net.op("Reshape", net.conv(net.stem(32), 32, 1), net.ints(-1))
    model = net.model(net.op("Gather", scores, over_a_threshold(net, scores)))
    feeds, unseen = net.feeds(), net.feeds(20)
    with pytest.raises(
        ptqflow.InputError, match=r"changed an output's length.*\n.*on labelled data"
    ):
        ptqflow.quantize(model, feeds, effort="fast")
    module = ptqflow.quantize(model, feeds, min_sqnr_db=None)
    wanted, got = ([s.run(None, f)[0] for f in unseen] for s in map(session, (model, module.mod)))
    same = [(a, b) for a, b in zip(wanted, got, strict=True) if len(a) == len(b)]
    figures = module.evaluate(unseen, latency_runs=1)
    assert 0 < figures["changed_length"] == 20 - len(same) < 20
    assert f"length differs from the float model's on {20 - len(same)} of 20" in warnings_of()
    alike = decibels(*map(np.concatenate, zip(*same, strict=True)))
    assert figures["same_length_sqnr_db"] == pytest.approx(alike, abs=0.01)


def test_masks_shapes_and_decomposed_activations_decide_nothing():
    net = Net((4, 8))
    y = net.linear(net.op("Where", net.op("Greater", net.x, net.const(0)), net.x, net.x), 8, 8)
    y = net.op("Where", net.op("Greater", y, net.const(0)), y, net.op("Exp", y))
    y = net.op("Where", net.op("IsNaN", y), net.const(0), y)
    shape = net.op("Floor", net.op("Cast", net.op("Shape", y), to=TensorProto.FLOAT))
    y = net.op("Reshape", y, net.op("Cast", shape, to=TensorProto.INT64))
    best = net.op("Cast", net.op("ArgMax", y, name="best"), to=TensorProto.FLOAT, name="index")
    graph = load_model(net.model(y, best)).graph
    found = downstream_of_decisions(graph, lambda node: node.op_type == "MatMul")
    assert {value.name for value in found} == {"best_0", "index_0"}


@pytest.mark.parametrize("count", [29, 31])
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]], ids=["batch first", "time first"])
def test_a_short_last_batch_leaves_the_rows_paired(monkeypatch, count, order):
    net = Net((8, 16), batch=4)
    x = net.op("Transpose", net.x, perm=order)
    x = net.linear(net.op("Relu", net.linear(x, 16, 32)), 32, 16)
    model = net.model(net.op("Transpose", x, perm=order))
    fits = []

    def solve_layer(matrix, bias, rows, wanted, fit_qparams, techniques, *more):
        got = rows @ matrix.swapaxes(1, 2) + (0 if bias is None else bias)
        fits.append((techniques.regression, decibels(wanted, got) > 25))
        return solve.solve_layer(matrix, bias, rows, wanted, fit_qparams, techniques, *more)

    monkeypatch.setattr(sequence, "solve_layer", solve_layer)
    data = np.float32(net.rng.normal(size=(count, 8, 16)))
    ptqflow.quantize(model, data, operators=ALL_STATIC)
    assert fits == [(True, True)] * 2
