"""Models that decide their own length."""

import numpy as np
import pytest
from nets import Net, precisions, recovered, session, size_share, sqnr
from onnx import TensorProto

import ptqflow


@pytest.mark.parametrize("rounding", ["Ceil", "Round", None])
def test_the_layers_in_front_of_a_length_keep_enough_precision_to_leave_it(rounding, tmp_path):
    net = Net((40, 96), batch=1)
    encoded = net.op("Relu", net.linear(net.x, 96, 192, name="encoder"))
    frames = net.op(
        "Exp", net.op("Add", net.linear(encoded, 192, 1, name="duration"), net.const(1))
    )
    frames = net.op("Cast", net.op(rounding, frames) if rounding else frames, to=TensorProto.INT64)
    ends = net.op("CumSum", net.op("Reshape", frames, net.ints(-1)), net.const(0, np.int64))
    zero, one = net.const(0, np.int64), net.const(1, np.int64)
    times = net.op("Range", zero, net.op("ReduceMax", ends, keepdims=0), one)
    passed = net.op(
        "Cast",
        net.op("GreaterOrEqual", net.op("Unsqueeze", times, net.ints(1)), ends),
        to=TensorProto.INT64,
    )
    spread = net.op("Gather", encoded, net.op("ReduceSum", passed, net.ints(1), keepdims=0), axis=1)
    model = net.model(net.linear(spread, 192, 192, name="decoder"))

    module, feeds = ptqflow.quantize(model, net.feeds()), net.feeds()
    found = precisions(module)
    assert found["encoder"] == "weights16" and found["decoder"] in ("integer", "dynamic")
    slow, fast = session(model), session(module.mod)
    assert all(slow.run(None, f)[0].shape == fast.run(None, f)[0].shape for f in feeds)
    assert sqnr(model, module.mod, feeds) > 30 and size_share(module.mod, model) < 0.4
    assert recovered(module, model, tmp_path)
