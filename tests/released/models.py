"""The float models behind the frozen files. Between them they need every rewrite of the release."""

import numpy as np
from nets import Net, initializers

END = np.iinfo(np.int64).max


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
    """Token 0 is loud, and so are some channels behind each norm."""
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


def feeds(name, count):
    rng = np.random.default_rng(count)
    if name == "transformer":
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
