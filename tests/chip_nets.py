"""Small models of the kinds that vendors' toolchains trip over. Each gives a model and feeds."""

import numpy as np
from nets import ROOT, Net, residual_net

TOKENS, WIDTH, HEADS = 16, 32, 2
FP8 = {"activation_dtype": "float8", "weight_dtype": "float8"}
# Runs of nodes by their numbers, so that each kind of node meets a conversion.
MIXED = {"operators": [{"match": "*[12569]", "activation_dtype": "uint16"}]}


def python_of(runtime):
    """tests/backends/vendors/install.sh makes it. It runs in a network of loopback alone."""
    return str(ROOT / "build/runtimes" / runtime / "python")


def relu6():
    net, model = residual_net()
    return model, net.feeds(40)


def detector():
    """SiLU blocks, a pyramid, and a head that joins wide boxes with scores from 0 to 1."""
    net = Net((3, 32, 32))

    def block(x, cin, cout=16, **attributes):
        y = net.conv(x, cin, cout, **attributes)
        return net.op("Mul", y, net.op("Sigmoid", y))

    def head(x):
        boxes = net.conv(x, 16, 4, 1, gains=40.0)
        joined = net.op("Concat", boxes, net.op("Sigmoid", net.conv(x, 16, 8, 1)), axis=1)
        return net.op("Reshape", joined, net.ints(0, 12, -1))

    fine = block(net.x, 3, strides=[2, 2])
    fine = net.op("Add", fine, block(block(fine, 16, group=16), 16, k=1))
    coarse = block(fine, 16, strides=[2, 2])
    up = net.op("Resize", coarse, "", net.const([1, 1, 2, 2]), mode="nearest")
    mixed = block(net.op("Concat", fine, up, axis=1), 32, k=1)
    rows = net.op("Concat", head(mixed), head(coarse), axis=2)
    return net.model(net.op("Transpose", rows, perm=[0, 2, 1])), net.feeds(40)


def hard_swish():
    """With squeeze and excitation, and clamps that a grid cannot do."""
    net = Net(opset=20)
    x = net.op("HardSwish", net.conv(net.x, 3, 16, gains=4.0))
    squeezed = net.op("Relu", net.conv(net.op("GlobalAveragePool", x), 16, 16, 1))
    x = net.op("Mul", x, net.op("HardSigmoid", net.conv(squeezed, 16, 16, 1)))
    x = net.op("Clip", net.conv(x, 16, 16), net.const(-0.25), net.const(0.5))
    x = net.op("Clip", net.conv(x, 16, 16), net.const(0.125), net.const(6))
    x = net.op("LeakyRelu", net.conv(x, 16, 16), alpha=0.1)
    x = net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    return net.model(net.conv(x, 16, 16, 1)), net.feeds(40)


def transformer(mask="Add", depth=-3.4e38, opset=17):
    """One block with an outlier channel and a padding mask. Before opset 17 LayerNorm is nodes."""
    net = Net((TOKENS, WIDTH), opset=opset)
    kept = net.op("Cast", net.input("mask", ("N", TOKENS), np.int64), to=1)
    kept = net.op("Unsqueeze", kept, net.ints(1, 2))

    def norm(x):
        gain, bias = net.const(net.rng.uniform(0.5, 1.5, WIDTH)), net.normal(WIDTH, spread=0.1)
        if opset >= 17:
            return net.op("LayerNormalization", x, gain, bias)
        centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
        variance = net.op("ReduceMean", net.op("Pow", centred, net.const(2)), axes=[-1])
        root = net.op("Sqrt", net.op("Add", variance, net.const(1e-5)))
        return net.op("Add", net.op("Mul", net.op("Div", centred, root), gain), bias)

    def heads(x, perm):
        split = net.op("Reshape", net.linear(x, WIDTH, WIDTH), net.ints(0, TOKENS, HEADS, -1))
        return net.op("Transpose", split, perm=perm)

    def masked(scores):
        if mask == "Where":
            return net.op("Where", net.op("Cast", kept, to=9), scores, net.const(depth))
        hidden = net.op("Mul", net.op("Sub", net.const(1), kept), net.const(depth))
        return net.op("Add", scores, hidden)

    x = net.op("Mul", net.linear(net.x, WIDTH, WIDTH), net.const([12] + [1] * (WIDTH - 1)))
    y = norm(x)
    scores = net.op("MatMul", heads(y, [0, 2, 1, 3]), heads(y, [0, 2, 3, 1]), name="scores")
    if mask == "unscaled":
        logits = net.op("Div", masked(scores), net.const(4))
    else:
        logits = masked(net.op("Div", scores, net.const(4)))
    weights = net.op("Softmax", logits, name="weights")
    y = net.op("MatMul", weights, heads(y, [0, 2, 1, 3]), name="mixing")
    y = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1, 3]), net.ints(0, TOKENS, WIDTH))
    x = net.op("Add", x, net.linear(y, WIDTH, WIDTH))
    y = net.linear(norm(x), WIDTH, 2 * WIDTH)
    gate = net.op("Add", net.op("Erf", net.op("Div", y, net.const(2**0.5))), net.const(1))
    y = net.op("Mul", net.op("Mul", y, gate), net.const(0.5))
    x = net.op("Add", x, net.linear(y, 2 * WIDTH, WIDTH, name="narrowing"))
    lengths = net.rng.integers(2, TOKENS + 1, 40)
    feeds = [
        feed | {"mask": np.int64([np.arange(TOKENS) < length])}
        for feed, length in zip(net.feeds(40), lengths, strict=True)
    ]
    return net.model(net.linear(norm(x), WIDTH, WIDTH)), feeds


def older_transformer():
    return transformer("Where", -np.inf, opset=14)


def text_encoder():
    """A table, and the mask and the guard against NaN as PyTorch's default exporter writes them."""
    net = Net((TOKENS,), opset=18, dtype=np.int64)
    net.dtype = np.float32
    places = net.const([[[[0, token] for token in range(TOKENS)]]], np.int64)
    kept = net.op("GatherND", net.op("Cast", net.x, to=9), places)
    x = net.op("Gather", net.normal(50, WIDTH), net.x, name="table")
    keys = net.op("Transpose", net.linear(x, WIDTH, WIDTH), perm=[0, 2, 1])
    scores = net.op("MatMul", net.op("Mul", x, net.const(0.2)), keys, name="scores")
    mask = net.op("Where", kept, net.const(0), net.const(-np.inf))
    weights = net.op("Softmax", net.op("Add", scores, mask))
    weights = net.op("Where", net.op("IsNaN", weights), net.const(0), weights)
    model = net.model(net.linear(net.op("MatMul", weights, x, name="mixing"), WIDTH, WIDTH))
    lengths = net.rng.integers(2, TOKENS + 1, (40, 1))
    ids = net.rng.integers(1, 50, (40, TOKENS)) * (np.arange(TOKENS) < lengths)
    return model, [{"x": row[None]} for row in ids]


MODELS = [relu6, detector, hard_swish, transformer, older_transformer]
