"""One attention block, with its mask spelled as various exporters do."""

import numpy as np
from nets import Net

TOKENS, WIDTH = 16, 32
LOWEST = np.finfo(np.float32).min
FLOAT, INT64, BOOL = 1, 7, 9
FUTURE = np.triu(np.ones((TOKENS, TOKENS), bool), 1)


def real(net):
    return net.op("Cast", net.op("Unsqueeze", "mask", net.ints(1)), to=FLOAT)


def padding(net):
    return net.op("Sub", net.const(1), real(net))


def is_padding(net):
    return net.op("Equal", net.op("Unsqueeze", "mask", net.ints(1)), net.ints(0))


def times(depth, kind="Add"):
    return lambda net, scores: net.op(kind, scores, net.op("Mul", padding(net), net.const(depth)))


def replaced(depth):
    return lambda net, scores: net.op("Where", is_padding(net), net.const(depth), scores)


def added(bias):
    return lambda net, scores: net.op("Add", scores, bias(net))


def in_integers(net):
    lowered = net.op("Sub", net.op("Unsqueeze", "mask", net.ints(1)), net.ints(1))
    return net.op("Mul", net.op("Cast", lowered, to=FLOAT), net.const(1e9))


def masked_fill(net):
    inverted = padding(net)
    return net.op("Where", net.op("Cast", inverted, to=BOOL), net.const(LOWEST), inverted)


def causal_and_padding(net, scores):
    """Where both hide a token, their sum is minus infinity."""
    bias = net.op("Add", masked_fill(net), net.const(np.where(FUTURE, LOWEST, 0)))
    return net.op("Max", net.op("Add", scores, bias), net.const(LOWEST))


def merged_into_causal(net):
    causal = net.const(np.where(FUTURE, LOWEST, 0))
    is_hidden = net.op("Equal", net.op("Add", causal, real(net)), net.const(0))
    return net.op("Where", is_hidden, net.const(LOWEST), causal)


def with_position_bias(net):
    bias = net.op("Mul", padding(net), net.const(-1e9))
    return net.op("Add", net.normal(TOKENS, TOKENS), bias)


def outer_product(net, scores):
    flags = real(net)
    square = net.op("MatMul", net.op("Transpose", flags, perm=[0, 2, 1]), flags)
    hidden = net.op("Sub", net.const(1), square)
    return net.op("Add", scores, net.op("Mul", hidden, net.const(-1e4)))


def blended(net, scores):
    kept = net.op("Mul", scores, real(net))
    return net.op("Sub", kept, net.op("Mul", net.const(1e4), padding(net)))


SPELLINGS = {
    "times -10000": times(-1e4),
    "times -100": times(-100),
    "times the lowest float": times(LOWEST),
    "subtracted": times(1e6, "Sub"),
    "Where -inf": replaced(-np.inf),
    "Where -50": replaced(-50),
    "0 or -inf": added(lambda n: n.op("Where", is_padding(n), n.const(-np.inf), n.const(0))),
    "a logarithm": added(lambda net: net.op("Log", real(net))),
    "in integers": added(in_integers),
    "masked_fill": added(masked_fill),
    "causal plus padding": causal_and_padding,
    "merged into causal": added(merged_into_causal),
    "with a position bias": added(with_position_bias),
    "blended": blended,
    "an outer product": outer_product,
    "given as a bias": added(lambda net: net.op("Unsqueeze", "mask", net.ints(1))),
}


def attention(net, x, masked):
    query, key, value = (net.linear(x, WIDTH, WIDTH) for _ in range(3))
    scores = net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1]))
    weights = net.op("Softmax", masked(net, net.op("Div", scores, net.const(8))), name="weights")
    return net.linear(net.op("MatMul", weights, value), WIDTH, WIDTH)


def masked_net(build, is_padded, dtype=np.int64, values=(1, 0)):
    """The model, and 40 feeds. The first 32 have padding only if asked; the others always do.

    Padding is on the left, so that a causal mask does not hide it too, and its tokens are all
    alike, so that their weight shows. `values` stand in the mask for a real token and for padding.
    """
    net = Net((TOKENS, WIDTH), opset=18)
    net.input("mask", ("N", TOKENS), dtype)
    model, feeds = net.model(build(net)), net.feeds(40, reach=2)
    for number, feed in enumerate(feeds):
        is_real = np.arange(TOKENS) >= (net.rng.integers(3, 7) if is_padded or number > 31 else 0)
        feed["x"][0, ~is_real] = feeds[0]["x"][0, -1]
        feed["mask"] = np.where(is_real, *values).astype(dtype)[None]
    return model, feeds


def encoder(spelling, is_padded=False):
    """Its output has the last tokens only, which are real."""

    def build(net):
        y = attention(net, net.x, SPELLINGS[spelling])
        return net.op("Slice", y, net.ints(TOKENS - 4), net.ints(TOKENS), net.ints(1))

    form = (np.float32, (0, LOWEST)) if spelling == "given as a bias" else ()
    return masked_net(build, is_padded, *form)


def tokens_and_weights(net):
    weights = net.op("Cast", net.op("Unsqueeze", "mask", net.ints(2)), to=FLOAT)
    return net.linear(net.x, WIDTH, WIDTH), weights


def summed(net, y):
    return net.op("ReduceSum", y, net.ints(1), keepdims=0)


def mean_pooling(net):
    y, weights = tokens_and_weights(net)
    count = net.op("Clip", summed(net, weights), net.const(1e-9))
    return net.op("Div", summed(net, net.op("Mul", y, weights)), count)


def mean_by_shares(net):
    y, weights = tokens_and_weights(net)
    shares = net.op("Div", weights, net.op("ReduceSum", weights, net.ints(1)))
    return summed(net, net.op("Mul", y, shares))


def max_pooling(net):
    y, weights = tokens_and_weights(net)
    bias = net.op("Mul", net.op("Sub", weights, net.const(1)), net.const(1e9))
    return net.op("ReduceMax", net.op("Add", y, bias), net.ints(1), keepdims=0)


def filled_in(net):
    y, weights = tokens_and_weights(net)
    filler = net.op("Mul", net.op("Sub", net.const(1), weights), net.const(-8))
    return net.op("Add", net.op("Mul", y, weights), filler)


def sine_positions(net):
    """As DETR makes them of its pixel mask."""
    y, weights = tokens_and_weights(net)
    places = net.op("CumSum", weights, net.const(1, np.int64))
    last = net.op("Slice", places, net.ints(-1), net.ints(TOKENS), net.ints(1))
    shares = net.op("Div", places, net.op("Add", last, net.const(1e-6)))
    angles = net.op("Mul", shares, net.const(np.linspace(1, 60, WIDTH)))
    return net.op("Add", y, net.op("Sin", angles))


def in_a_branch(bias):
    """The main graph computes the mask, and a subgraph with the layers reads it."""

    def build(net):
        outer = bias(net)
        is_taken = net.op("Less", net.op("ReduceMin", net.x, keepdims=0), net.const(9))
        taken = net.body(lambda: [attention(net, net.x, added(lambda _: outer))])
        other = net.body(lambda: [net.op("Neg", net.x)])
        return net.op("If", is_taken, then_branch=taken, else_branch=other)

    return build


OTHER_USES = [mean_pooling, mean_by_shares, max_pooling, filled_in, sine_positions]


def rotary_positions(net):
    """Real tokens are counted from the start of the padding."""
    count = net.op("Gather", net.op("Shape", net.x), net.const(1, np.int64))
    places = net.op("Range", net.const(0, np.int64), count, net.const(1, np.int64))
    places = net.op("Unsqueeze", net.op("Cast", places, to=FLOAT), net.ints(1))
    angles = net.op("Mul", places, net.const(np.geomspace(1, 0.01, WIDTH)))
    return net.op("Mul", net.linear(net.x, WIDTH, WIDTH), net.op("Cos", angles))
