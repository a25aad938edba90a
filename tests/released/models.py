"""The float models behind the frozen files. Between them they need every rewrite of the release."""

import chip_nets
import numpy as np
from nets import Net, initializers
from onnx import TensorProto, numpy_helper

END = np.iinfo(np.int64).max
CONTRIB = {"domain": "com.microsoft"}


def cnn():
    net = Net((3, 12, 12), opset=18)
    corners = [(0, 0), (1, 0), (0, 1), (1, 1)]
    cut = net.ints(END, END), net.ints(2, 3), net.ints(2, 2)
    y = net.op("Concat", *(net.op("Slice", net.x, net.ints(*at), *cut) for at in corners), axis=1)
    gains = np.geomspace(0.1, 4, 8)
    y = net.conv(y, 12, 8, gains=gains, name="stem")
    y = net.op("Mul", y, net.op("Sigmoid", y))
    y = net.conv(y, 8, 8, group=8, gains=1 / gains, name="depthwise")
    gains = np.geomspace(1, 50, 32)
    y = net.op("Relu", net.conv(y, 8, 32, gains=gains, name="uneven"))
    y = net.op("Pad", y, net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    weight = net.rng.normal(0, 0.1, (32, 32, 3, 3)) / gains[:, None, None]
    y = net.op("Conv", y, net.const(weight), name="even")
    y = net.op("HardSwish", net.batch_norm(y, 32))
    y = net.conv(net.batch_norm(y, 32), 32, 16, 1, name="narrow")
    gate = net.op("Clip", net.op("Add", y, net.const(3)), net.const(0), net.const(6))
    y = net.op("Div", net.op("Mul", y, gate), net.const(6))
    y = net.op("Dropout", net.op("ReduceMean", y, net.ints(2, 3), keepdims=0))
    weight = net.op("Transpose", net.normal(3, 16))
    return net.model(net.op("Gemm", y, weight, net.normal(3), alpha=0.5, name="head"))


def transformer():
    """Token 0 is an outlier, and so are some channels after each LayerNorm."""
    net = Net(opset=20)
    net.inputs.clear()
    table, gains = net.rng.normal(size=(20, 32)), np.geomspace(1, 100, 32)
    table[0] *= 200
    y = net.op("Gather", net.const(table), net.input("x", ("N", 12), np.int64), name="table")

    def behind_a_norm(x, name):
        x = net.op("LayerNormalization", x, net.const(gains), net.normal(32))
        weight = net.rng.normal(0, 0.2, (32, 32)) / gains[:, None]
        return x, net.op("MatMul", x, net.const(weight), name=name)

    _, y = behind_a_norm(net.linear(y, 32, 32, name="levelled"), "folded")
    y = net.op("Einsum", net.op("Gelu", y), net.normal(32, 32, spread=0.2), equation="bti,io->bto")
    scores = net.op("Softmax", net.op("Einsum", y, y, equation="bqi,bki->bqk"))
    skip, y = behind_a_norm(net.op("MatMul", scores, y), "smoothed")
    gate = net.op("Add", net.op("Erf", net.op("Div", y, net.const(2**0.5))), net.const(1))
    y = net.linear(net.op("Mul", net.op("Mul", y, gate), net.const(0.5)), 32, 32, name="head")
    return net.model(net.op("Add", net.op("Mul", y, net.const(2)), net.op("Tanh", skip)))


def recurrent():
    """An old export in float16, whose nodes have no names."""
    net = Net((4, 16), opset=11, batch=1, dtype=np.float16)
    y = net.op("Transpose", net.linear(net.x, 16, 16), perm=[1, 0, 2])
    weights = [net.normal(1, 64, 16, spread=0.3) for _ in range(2)]
    y = net.op("Squeeze", net.op("LSTM", y, *weights, hidden_size=16), axes=[1])
    model = net.model(net.op("Identity", net.linear(y, 16, 4)))
    for node in model.graph.node:
        node.name = ""
    return model


def masked():
    """Attention behind a padding mask, which each accelerator's target treats differently."""
    return chip_nets.transformer()[0]


def subgraphs():
    """An If whose branches share a weight, and a Loop."""
    net = Net((4, 32))
    shared, rate = net.normal(32, 32, spread=0.2), net.input("rate", (), np.int64)
    start = net.op("Relu", net.linear(net.x, 32, 32, name="first"))

    def branch(name):
        return [net.linear(net.op("Relu", net.op("MatMul", start, shared)), 32, 32, name=name)]

    branches = {
        "then_branch": net.body(lambda: branch("fast")),
        "else_branch": net.body(lambda: branch("slow")),
    }
    y = net.op("If", net.op("Equal", rate, net.const(16, np.int64)), name="choice", **branches)
    ports = [
        ("step", TensorProto.INT64, ()),
        ("goes_on", TensorProto.BOOL, ()),
        ("rows", TensorProto.FLOAT, None),
    ]
    body = net.body(
        lambda: [net.op("Identity", "goes_on"), net.linear("rows", 32, 32, name="inner")], ports
    )
    steps = net.const(2, np.int64)
    return net.model(net.op("Loop", steps, net.const(True, bool), y, body=body, name="loop"))


def tied():
    """An embedding table that is also the last layer, and a large constant that is added."""
    net = Net()
    net.inputs.clear()
    table = net.normal(128, 64)
    y = net.op("Gather", table, net.input("x", ("N", 64), np.int64), name="table")
    y = net.linear(net.op("Add", y, net.normal(64, 64), name="positions"), 64, 64)
    return net.model(net.op("MatMul", y, net.op("Transpose", table), name="head"))


def streaming():
    net = Net((16,), batch=1)
    kept = net.op("Mul", net.input("state", (1, 16)), net.const(0.5))
    state = net.op("Add", kept, net.op("Tanh", net.linear(net.x, 16, 16)), name="next")
    return net.model(net.linear(state, 16, 8), state)


def fused():
    """Operators that hide a layer's weights, and forms of later opsets."""
    net = Net((8, 6, 6), opset=21)
    weights = net.normal(8, 8, 3, 3, spread=0.1), net.normal(8, spread=0.1)
    y = net.op("FusedConv", net.x, *weights, pads=[1] * 4, activation="Relu", **CONTRIB)
    y = net.op("Resize", y, "", net.const([2, 2]), axes=[2, 3])
    y = net.conv(net.op("Pad", y, net.ints(1, 1), "", net.ints(-1)), 8, 32, 1)
    y = net.op("ReduceMean", y, net.ints(2, 3), keepdims=0)
    y = net.op("FusedGemm", y, net.normal(32, 64), net.normal(64), activation="Tanh", **CONTRIB)
    y = net.op("FusedMatMul", y, net.normal(64, 64, spread=0.2), alpha=0.5, transB=1, **CONTRIB)
    weights = net.normal(16, 48, spread=0.2), net.normal(48, spread=0.1)
    y = net.op("Reshape", y, net.ints(0, 4, 16))
    y = net.op("Attention", y, *weights, num_heads=2, **CONTRIB)
    return net.model(net.op("Einsum", y, net.normal(16, 2, 4), equation="abc,cde->abde"))


def late_opset():
    """A model that needs each pass of the orders v2 and v3."""
    net = Net((8, 6, 6), opset=28)
    y = net.op("Resize", net.stem(), "", net.const([2, 2]), axes=[2, 3])
    y = net.conv(net.op("Pad", y, net.ints(1, 1), "", net.ints(-1)), 8, 8)
    y = net.op("Resize", y, "", "", net.ints(8, 8), axes=[2, 3])
    y = net.op("SpaceToDepth", y, blocksize=2, mode="CRD")
    y = net.op("CenterCropPad", y, net.ints(3), axes=[2])
    return net, net.model(net.op("ReduceMean", net.conv(y, 32, 8), net.ints(2, 3), keepdims=0))


def irregular():
    """A quantized weight, a constant If whose branches repeat names, and an optional input."""
    net = Net((16,))
    weight = net.op("DequantizeLinear", net.const(np.ones((16, 16)), np.int8), net.const(0.5))
    y = net.op("MatMul", net.x, weight)
    branch = net.body(lambda: [net.linear(y, 16, 16, name="inner")])
    y = net.op("If", net.const(True, bool), then_branch=branch, else_branch=branch)
    gain = net.normal(16)
    net.input(gain, (16,))
    return net.model(net.op("Mul", net.linear(y, 16, 16), gain))


def with_ones(model):
    """Set the random weights to 1, so that the model does not depend on numpy's generator."""
    branches = [entry.g for node in model.graph.node for entry in node.attribute]
    for graph in (model.graph, *branches):
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) >= 8:
                ones = np.ones(tensor.dims, np.float32)
                tensor.CopyFrom(numpy_helper.from_array(ones, tensor.name))
    return model


def feeds(name, count):
    rng = np.random.default_rng(count)
    if name == "masked":
        return chip_nets.transformer()[1][:count]
    if name == "subgraphs":
        rows = rng.uniform(-1, 1, (count, 1, 4, 32)).astype(np.float32)
        return [{"x": x, "rate": np.array(8 + n % 2 * 8)} for n, x in enumerate(rows)]
    if name == "streaming":
        return list(rng.uniform(-1, 1, (2, count, 16)).astype(np.float32))
    if name == "tied":
        arrays = rng.integers(0, 128, (count, 64))
    elif name == "fused":
        arrays = rng.uniform(-1, 1, (count, 8, 6, 6)).astype(np.float32)
    elif name == "transformer":
        arrays = rng.integers(1, 20, (count, 12))
        arrays[:, 3] = 0
    elif name == "cnn":
        arrays = rng.uniform(-1, 1, (count, 3, 12, 12)).astype(np.float32)
    else:
        arrays = rng.uniform(-1, 1, (count, 4, 16)).astype(np.float16)
    return arrays


def other_tensors(model):
    """New values for every second float tensor, so that layers change in different ways."""
    floats = [(k, a) for k, a in initializers(model).items() if a.dtype.kind == "f" and a.ndim]
    return {name: array * 0.75 for name, array in floats[::2]}
