"""Gradients against finite differences of the whole model, run by ONNX Runtime."""

import numpy as np
import pytest
from nets import Net, session

from ptqflow.calibration.sensitivity.backward import Backward
from ptqflow.graph import edit
from ptqflow.graph.files import load_model
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Session

SHAPE = (4, 7, 6)


def positive(net):
    return net.op("Add", net.op("Mul", net.x, net.x), net.const(0.5))


def transposed_conv(net, **attributes):
    group = attributes.get("group", 1)
    return net.op("ConvTranspose", net.x, net.normal(4, 6 // group, 3, 3), **attributes)


def gemm(net, **attributes):
    rows = net.op("Reshape", net.x, net.ints(14, 12))
    return net.op("Gemm", rows, rows, net.op("ReduceMean", rows), alpha=0.5, beta=2.0, **attributes)


def sequence(net):
    parts = net.op("SplitToSequence", net.x, axis=1)
    return net.op("Mul", *(net.op("SequenceAt", parts, net.const(n, np.int64)) for n in (0, 2)))


def skip_norm(net, kind, *more):
    """Both the normalized sum and the plain sum reach the output."""
    x = net.op("Reshape", net.x, net.ints(1, 14, 12))
    inputs = x, net.op("Tanh", x), net.normal(12), *more
    y, _, _, total = net.op(kind, *inputs, outputs=4, domain="com.microsoft")
    return net.op("Add", y, total)


def angles(net, count):
    radians = net.rng.uniform(0, 6, (16, count))
    return net.const(np.cos(radians)), net.const(np.sin(radians))


def grouped_attention(net, packed=True, past=0, **attributes):
    """Four heads of 16 channels share two keys and values, over seven new tokens."""
    x = net.op("Reshape", net.x, net.ints(1, 7, 24))
    widths = (128,) if packed else (64, 32, 32)
    qkv = [net.op("MatMul", x, net.normal(24, n, spread=0.2)) for n in widths] + [""] * 2 * packed
    caches = [net.normal(1, 2, past, 16) if past else "" for _ in "kv"]
    lengths = net.const([past + 6], np.int32), net.const(past + 7, np.int32)
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    inputs = *qkv, *caches, *lengths, *angles(net, 8)
    return net.op("GroupQueryAttention", *inputs, outputs=3, **attributes)[0]


def rotary(net, *shape, **attributes):
    x, positions = net.op("Reshape", net.x, net.ints(*shape)), net.const([range(2, 9)], np.int64)
    inputs = x, positions, *angles(net, 3)
    return net.op("RotaryEmbedding", *inputs, domain="com.microsoft", **attributes)


CASES = {
    "rms norm": lambda n: n.op("SimplifiedLayerNormalization", n.x, n.normal(6)),
    "skip rms norm": lambda n: skip_norm(n, "SkipSimplifiedLayerNormalization", n.normal(12)),
    "skip norm": lambda n: skip_norm(n, "SkipLayerNormalization", n.normal(12), n.normal(12)),
    "grouped attention": grouped_attention,
    "grouped, with a cache": lambda n: grouped_attention(n, packed=False, past=3, scale=0.1),
    "grouped, local": lambda n: grouped_attention(n, local_window_size=3, rotary_interleaved=1),
    "rotary": lambda n: rotary(n, 1, 7, 24),
    "rotary, by heads": lambda n: rotary(n, 1, 4, 7, 6, interleaved=1),
    "conv": lambda n: n.conv(n.x, 4, 5),
    "strided conv": lambda n: n.conv(n.x, 4, 6, group=2, strides=[2, 3], pads=[0, 1, 2, 0]),
    "dilated depthwise": lambda n: n.conv(n.x, 4, 4, group=4, dilations=[2, 1]),
    "same upper": lambda n: n.conv(n.x, 4, 4, k=2, strides=[2, 1], auto_pad="SAME_UPPER"),
    "same lower": lambda n: n.conv(n.x, 4, 4, k=2, auto_pad="SAME_LOWER"),
    "conv 1-D": lambda n: n.conv(n.op("Reshape", n.x, n.ints(1, 4, -1)), 4, 3, rank=1),
    "transposed": lambda n: transposed_conv(n, strides=[2, 2], pads=[1, 0, 0, 1]),
    "transposed groups": lambda n: transposed_conv(
        n, group=2, strides=[2, 2], output_padding=[1, 1]
    ),
    "matmul": lambda n: n.linear(n.x, 6, 3),
    "attention": lambda n: n.op("MatMul", n.x, n.op("Transpose", n.x, perm=[0, 1, 3, 2])),
    "gemm A": lambda n: gemm(n, transA=1),
    "gemm B": lambda n: gemm(n, transB=1),
    "max pool": lambda n: n.op("MaxPool", n.x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "average pool": lambda n: n.op("AveragePool", n.x, kernel_shape=[2, 3], strides=[2, 1]),
    "global pool": lambda n: n.op("GlobalAveragePool", n.x),
    "mean": lambda n: n.op("ReduceMean", n.x, axes=[1, -1], keepdims=0),
    "sum": lambda n: n.op("ReduceSum", n.x, n.ints(2), keepdims=0),
    "norm": lambda n: n.op("ReduceL2", n.x, axes=[1]),
    "peak": lambda n: n.op("ReduceMax", n.x, axes=[3]),
    "softmax": lambda n: n.op("Softmax", n.x, axis=1),
    "log softmax": lambda n: n.op("LogSoftmax", n.x),
    "layer norm": lambda n: n.op("LayerNormalization", n.x, n.normal(7, 6), axis=2),
    "instance norm": lambda n: n.op("InstanceNormalization", n.x, n.normal(4), n.normal(4)),
    "broadcast": lambda n: n.op("Div", n.x, n.op("ReduceMean", positive(n), axes=[1, 2])),
    "log": lambda n: n.op("Log", positive(n)),
    "root": lambda n: n.op("Sqrt", positive(n)),
    "power": lambda n: n.op("Pow", positive(n), n.x),
    "silu": lambda n: n.op("Mul", n.x, n.op("Sigmoid", n.x)),
    "erf and tanh": lambda n: n.op("Sub", n.op("Erf", n.x), n.op("Tanh", n.x)),
    "softplus, by central differences": lambda n: n.op("Softplus", n.x),
    "gelu, by central differences": lambda n: n.op("Gelu", n.x, domain="com.microsoft"),
    "concat": lambda n: n.op("Concat", n.x, n.normal(1, 1, 7, 6), positive(n), axis=1),
    "slice, by its indices": lambda n: n.op(
        "Slice", n.x, n.ints(1), n.ints(6), n.ints(2), n.ints(2)
    ),
    "gather twice": lambda n: n.op("Gather", n.x, n.ints(0, 3, 3), axis=1),
    "pad": lambda n: n.op("Pad", n.x, n.ints(0, 0, 1, 2, 0, 0, 2, 1), mode="reflect"),
    "resize": lambda n: n.op("Resize", n.x, "", n.const([1, 1, 2, 2])),
    "split": lambda n: n.op("Mul", *n.op("Split", n.x, axis=1, outputs=2)),
    "sequence": sequence,
}


def gradient_and_differences(build, directions):
    """The input's gradient along a random seed, and finite differences in some directions."""
    net = Net(SHAPE, batch=1)
    proto, (feed,) = net.model(build(net)), net.feeds(1)
    model, runner = load_model(proto), session(proto)
    tensors = Session(tapped(model, list(edit.values_of(model.graph))), optimize=False).run(feed)
    seed = net.rng.normal(size=runner.run(None, feed)[0].shape).astype(np.float32)
    gradients = Backward(model).gradients(tensors, {proto.graph.output[0].name: seed}, 0)
    (gradient,) = (g for value, g, consumer in gradients if value.name == "x" and not consumer)

    def difference(direction):
        up, down = (runner.run(None, {"x": feed["x"] + s * direction})[0] for s in (1e-3, -1e-3))
        return float(((up - down) * seed).sum() / 2e-3)

    return gradient, np.array(list(map(difference, directions)))


def directions(count):
    return np.random.default_rng(1).choice(np.float32([-1, 1]), (count, 1, *SHAPE))


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_matches_finite_differences(name):
    gradient, differences = gradient_and_differences(CASES[name], directions(6))
    predicted = (directions(6) * gradient).reshape(6, -1).sum(1)
    assert np.linalg.norm(predicted - differences) < 0.02 * np.linalg.norm(differences)


def recurrent(net):
    steps = net.op("Reshape", net.x, net.ints(14, 1, 12))
    return net.op(
        "GRU", steps, net.normal(1, 48, 12), net.normal(1, 48, 16, spread=0.2), hidden_size=16
    )


WITH_NO_RULE = {
    "gru": recurrent,
    "attention with capped scores": lambda n: grouped_attention(n, softcap=0.5),
    "einsum": lambda n: n.op("Einsum", n.x, n.normal(6, 30, spread=20), equation="abcd,de->abce"),
    "linear resize": lambda n: n.op("Resize", n.x, "", n.const([1, 1, 3, 3]), mode="linear"),
    "running sum": lambda n: n.op("CumSum", n.x, n.const(2, np.int64)),
    "local response": lambda n: n.op("LRN", n.x, size=3, bias=400.0),
}


@pytest.mark.parametrize("name", WITH_NO_RULE)
def test_any_other_operator_passes_on_the_right_power(name):
    gradient, differences = gradient_and_differences(WITH_NO_RULE[name], directions(200))
    assert abs(10 * np.log10(np.square(gradient).sum() / np.square(differences).mean())) < 3
