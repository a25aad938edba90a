import itertools

import pytest
from nets import Net, kernels, sqnr

import ptqflow
from ptqflow.graph.roles import INTEGER_KERNELS

LAYERS = {
    "matmul": lambda net, x: net.linear(x, 32, 32, bias=False),
    "biased": lambda net, x: net.linear(x, 32, 32),
    "gemm": lambda net, x: net.op("Gemm", x, net.normal(32, 32, spread=0.2), net.normal(32)),
}
FOLLOWERS = {
    "relu": lambda net, y: net.op("Relu", y),
    "clip": lambda net, y: net.op("Clip", y, net.const(-1), net.const(1)),
    "residual": lambda net, y: net.op("Add", net.x, y),
    "scaled": lambda net, y: net.op("Mul", y, net.op("Sigmoid", net.x)),
    "tanh": lambda net, y: net.op("Tanh", net.op("Relu", y)),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("kind", "follower"), list(itertools.product(LAYERS, FOLLOWERS)))
def test_a_static_matmul_gets_its_kernel_whatever_follows(kind, follower, dtype):
    for shape, batch in [((32,), "N"), *([] if kind == "gemm" else [((4, 32), "N"), ((4, 32), 1)])]:
        net = Net(shape, batch=batch)
        y = net.x
        for _ in range(2):
            y = FOLLOWERS[follower](net, LAYERS[kind](net, y))
        model, feeds = net.model(y), net.feeds(16)
        options = {"mode": "static", "effort": "fast", "activation_dtype": dtype}
        options["activation_symmetric"] = dtype == "int8"
        quantized = ptqflow.quantize(model, feeds, **options).mod
        ran = kernels(quantized)
        assert sum(ran[kernel] for kernel in INTEGER_KERNELS) == 2, (shape, batch, ran)
        assert sqnr(model, quantized, feeds) > 30
