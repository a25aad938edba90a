"""Models that draw random numbers."""

import numpy as np
import onnx
import pytest
from nets import Net, operators

import ptqflow
from ptqflow.graph.files import load_model
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.session import Session

FEED = {"x": np.full((200, 100), 0.25, np.float32)}


def drawing(body, output="float", opset=17):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]>\n'
        f"g (float[a, b] x) => ({output}[c, d] y) {{ {body} }}"
    )


@pytest.mark.parametrize(
    "model",
    [
        drawing("y = RandomNormalLike<mean = 3.0, scale = 2.0>(x)"),
        drawing("y = RandomNormalLike(x)", opset=9),
        drawing("y = RandomNormal<shape = [200, 100]>()"),
        drawing("y = RandomUniformLike<low = -1.0, high = 5.0, dtype = 11>(x)", "double"),
        drawing("y = RandomUniform<shape = [200, 100]>()"),
        drawing("y = Bernoulli(x)"),
        drawing("y = Multinomial<sample_size = 50>(x)", "int32"),
        drawing(
            "r = Constant<value = float {0.3}>() on = Constant<value = bool {1}>() "
            "y = Dropout(x, r, on)"
        ),
        drawing(
            "on = Constant<value = bool {1}>() y = If(on)<"
            "then_branch = a () => (float[c, d] p) { p = RandomUniformLike(x) }, "
            "else_branch = b () => (float[c, d] q) { q = Identity(x) }>"
        ),
    ],
    ids=lambda model: model.graph.node[-1].op_type,
)
def test_pinned_draws_follow_the_sample_and_keep_their_distribution(model):
    free, pinned = Session(load_model(model)), Session(repeatable(load_model(model)))
    wanted, first = free.run(FEED)["y"], pinned.run(FEED)["y"]
    other, again = pinned.run({"x": FEED["x"] + 0.001})["y"], pinned.run(FEED)["y"]
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert (first.shape, first.dtype) == (wanted.shape, wanted.dtype)
    assert first.mean() == pytest.approx(wanted.mean(), abs=0.06 * float(wanted.std()))
    assert first.std() == pytest.approx(wanted.std(), rel=0.05)


def test_an_empty_tensor_draws_nothing():
    pinned = Session(repeatable(load_model(drawing("y = RandomNormalLike(x)"))))
    assert pinned.run({"x": np.zeros((3, 0), np.float32)})["y"].shape == (3, 0)


def test_a_noisy_model_is_compared_draw_for_draw_and_still_draws():
    net = Net()
    y = net.op("Identity", net.stem(32))
    y = net.op("Relu", net.conv(net.op("Add", y, net.op("RandomNormalLike", y)), 32, 32))
    model, feeds = net.model(net.conv(y, 32, 4)), net.feeds()
    module = ptqflow.quantize(model, feeds)
    assert module.evaluate(net.feeds(8), latency_runs=1)["sqnr_db"] > 28
    assert operators(module.mod)["RandomNormalLike"] == 1 and module.input_names == ["x"]
    assert ptqflow.quantize(model, feeds).mod == module.mod


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_draws_are_matched_through_the_rewrites_that_rename_or_fold_them(dtype):
    net = Net(dtype=dtype)
    y = net.conv(net.stem(32), 32, 4)
    training = net.op("Not", net.const(False, bool))
    dropped = net.op("Identity", net.op("Dropout", y, net.const(0.2), training))
    model = net.model(dropped, net.op("Identity", net.op("RandomUniformLike", y)))
    del model.graph.value_info[:]
    module = ptqflow.quantize(model, net.feeds())
    assert module.evaluate(net.feeds(8), latency_runs=1)["sqnr_db"] > 28
