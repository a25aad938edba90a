"""Detector outputs that concatenate box coordinates with scores, which are the last 8 channels."""

import numpy as np
import onnx
import pytest
from nets import Net, decibels, operators, session

import ptqflow
from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.graph.files import load_model

GAINS = np.array([640] * 4 + [1] * 8)


def flat(net, y):
    return net.op("Reshape", y, net.ints(0, 12, -1))


def joined(net, y):
    boxes = net.op("Mul", net.op("Sigmoid", net.conv(y, 32, 4, 1)), net.const(640))
    return flat(net, net.op("Concat", boxes, net.op("Sigmoid", net.conv(y, 32, 8, 1)), axis=1))


def levels(net, y):
    small = net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    return net.op("Concat", joined(net, y), joined(net, small), axis=2)


def split_and_scaled(net, y):
    parts = [flat(net, net.op("Sigmoid", net.conv(y, 32, 12, 1))) for _ in range(2)]
    boxes, scores = net.op(
        "Split", net.op("Concat", *parts, axis=2), net.ints(4, 8), axis=1, outputs=2
    )
    return net.op("Concat", net.op("Mul", boxes, net.const(640)), scores, axis=1)


def scaled_by_a_vector(net, y):
    rows = flat(net, net.op("Sigmoid", net.conv(y, 32, 12, 1)))
    return net.op("Mul", rows, net.const(GAINS[:, None]))


def scattered(net, y):
    rows = net.op("Transpose", flat(net, net.op("Sigmoid", net.conv(y, 32, 12, 1))), perm=[1, 0, 2])
    boxes = net.op("Mul", net.op("Slice", rows, net.ints(0), net.ints(4)), net.const(640))
    rows = net.op("ScatterND", rows, net.const(np.arange(4)[:, None], np.int64), boxes)
    return net.op("Transpose", rows, perm=[1, 0, 2])


def one_layer(net, y):
    return flat(net, net.conv(y, 32, 12, 1, gains=GAINS))


def picked(net, y):
    return net.op("Gather", joined(net, y), net.ints(*range(0, 144, 2)), axis=2)


def clipped(net, y):
    return net.op("Clip", joined(net, y), net.const(0), net.const(600))


def averaged(net, y):
    return net.op("Add", joined(net, y), joined(net, y))


def masked(net, y):
    return net.op("Mul", joined(net, y), net.op("Sigmoid", flat(net, net.conv(y, 32, 12, 1))))


def offset(net, y):
    rows = flat(net, net.op("Sigmoid", net.conv(y, 32, 12, 1)))
    return net.op("Add", rows, net.const(GAINS[:, None] - 1))


HEADS = [
    joined,
    levels,
    split_and_scaled,
    scaled_by_a_vector,
    scattered,
    one_layer,
    picked,
    clipped,
]


def detector(head):
    net = Net()
    return net, net.model(head(net, net.op("Relu", net.conv(net.stem(32), 32, 32))))


def outputs(model, feeds):
    loaded = session(model, fuse=False)
    return np.concatenate([loaded.run(None, feed)[0] for feed in feeds])


def compare(model, other, feeds):
    samples = Samples.write(Batch(feed, ["sample"], [None]) for feed in feeds)
    return Reference(load_model(model), samples).compare(load_model(other), "simulated")


@pytest.mark.parametrize("target", ["npu", "tensorrt", "x86", "arm64"])
@pytest.mark.parametrize("head", HEADS)
def test_the_scores_are_kept_and_the_figure_is_the_worse_parts(head, target):
    net, model = detector(head)
    quantized = ptqflow.quantize(model, net.feeds(16), target=target, effort="fast").mod
    unseen = net.feeds(4, reach=0.9)
    wanted, got = outputs(model, unseen), outputs(quantized, unseen)
    boxes, scores = (decibels(wanted[:, s], got[:, s]) for s in (slice(4), slice(4, None)))
    assert min(boxes, scores) > 25
    assert compare(model, quantized, unseen)["sqnr_db"] == pytest.approx(
        min(boxes, scores), abs=0.2
    )


@pytest.mark.parametrize("head", [*HEADS, averaged, masked, offset])
def test_scores_that_one_scale_erased_show_in_the_figure(head):
    net, model = detector(head)
    name, qparams = model.graph.output[0].name, (net.const(10), net.const(0, np.int8))
    rounded = net.model(
        net.op("DequantizeLinear", net.op("QuantizeLinear", name, *qparams), *qparams)
    )
    for node in rounded.graph.node:
        for names in (node.input, node.output):
            names[:] = [{name: "raw", rounded.graph.output[0].name: name}.get(n, n) for n in names]
    rounded.graph.output[0].name = name
    feeds = net.feeds(4)
    assert decibels(outputs(model, feeds), outputs(rounded, feeds)) > 25
    figures = compare(model, rounded, feeds)
    parts = sorted(part["sqnr_db"] for part in figures["outputs"][name]["parts"].values())
    assert figures["sqnr_db"] == parts[0] == pytest.approx(0) and len(parts) == 2 and parts[1] > 25


def test_like_ranges_are_one_part_and_stay_integer():
    net = Net()
    y = net.stem(32)
    model = net.model(net.op("Concat", net.conv(y, 32, 4, 1), net.conv(y, 32, 8, 1), axis=1))
    quantized = ptqflow.quantize(model, net.feeds(16), target="npu", effort="fast").mod
    onnx.checker.check_model(quantized)
    assert quantized.graph.node[-1].op_type == "DequantizeLinear" and operators(quantized)["Concat"]
    (entry,) = compare(model, quantized, net.feeds(4))["outputs"].values()
    assert "parts" not in entry


def test_one_neglected_class_is_no_part_of_its_own():
    net = Net((32,))
    weight = net.rng.normal(size=(32, 10)) * np.array([1e-3] + [1] * 9)
    model = net.model(net.op("MatMul", net.x, net.const(weight)))
    assert ptqflow.quantize(model, net.feeds(), target="npu").summary["check"]["sqnr_db"] > 30
