import itertools

import numpy as np
import onnx
import pytest
from nets import (
    Net,
    decibels,
    initializers,
    kernels,
    operators,
    precisions,
    recovered,
    residual_net,
    run,
    session,
    sqnr,
    stored_weights,
)
from onnx.reference import ReferenceEvaluator

import ptqflow
from ptqflow.graph.files import load_model
from ptqflow.runtime.session import Session

NET, MODEL = residual_net()
FEEDS, UNSEEN = NET.feeds(), NET.feeds(16, reach=0.9)


def checked(model, feeds, **options):
    module = ptqflow.quantize(model, feeds, **options)
    onnx.checker.check_model(module.mod, full_check=True)
    return module


def every_operator():
    net = Net()
    x = net.stem()
    gated = net.op("Mul", y := net.conv(x, 8, 8), net.op("Sigmoid", y))
    leaky = net.op("LeakyRelu", net.op("Add", net.op("HardSwish", net.conv(x, 8, 8)), x))
    y = net.op("AveragePool", net.op("Concat", gated, leaky, axis=1), kernel_shape=[2, 2])
    halves = net.op("Split", net.op("MaxPool", y, kernel_shape=[2, 2]), axis=1, outputs=2)
    return net, net.model(net.conv(net.op("Add", *halves), 8, 8, name="end"))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_qoperator_and_qdq_agree_within_a_step(dtype):
    net, model = every_operator()
    feeds = net.feeds()
    qdq, lowered = (
        checked(model, feeds, format=f, activation_dtype=dtype).mod for f in ("qdq", "qoperator")
    )
    counts = operators(lowered)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"], counts["QLinearConv"]) == (
        1,
        1,
        4,
    )
    for kind in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "AveragePool"):
        assert counts[f"QLinear{kind}"] and not counts[kind]
    step = initializers(lowered)[lowered.graph.node[-1].input[1]]
    assert np.abs(run(qdq, feeds)[0] - run(lowered, feeds)[0]).max() <= 1.001 * step
    assert sqnr(model, lowered, feeds) > 30


def test_qoperator_keeps_the_results_of_gemm_and_matmul_in_float():
    lowered = checked(MODEL, FEEDS, format="qoperator").mod
    assert operators(lowered)["QGemm"] == 1
    assert sqnr(ptqflow.quantize(MODEL, FEEDS).mod, lowered, UNSEEN) > 100
    net = Net((6, 32))
    model, feeds = net.model(net.linear(net.x, 32, 16)), net.feeds()
    qdq, lowered = (
        checked(model, feeds, mode="static", format=f).mod for f in ("qdq", "qoperator")
    )
    assert operators(lowered)["MatMulInteger"] == 1 and sqnr(qdq, lowered, feeds) > 100


@pytest.mark.parametrize("symmetric", [False, True])
def test_int8_activations_stay_int8_and_get_integer_kernels(symmetric):
    for net, model in (residual_net(), every_operator()):
        feeds = net.feeds()
        quantized = checked(
            model, feeds, activation_dtype="int8", activation_symmetric=symmetric
        ).mod
        assert "uint8" not in {array.dtype.name for array in initializers(quantized).values()}
        assert kernels(quantized)["QLinearConv"] == operators(model)["Conv"]
        assert sqnr(model, quantized, feeds) > 28


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_sixteen_bit_activations_beat_eight(dtype):
    int16, int8 = checked(MODEL, FEEDS, activation_dtype=dtype), ptqflow.quantize(MODEL, FEEDS)
    assert int16.mod.opset_import[0].version == 21 and int16.summary["variant"] == "INT16"
    assert np.abs(stored_weights(int16.mod, "last")[0].astype(int)).max() == 127
    assert sqnr(MODEL, int16.mod, UNSEEN) > sqnr(MODEL, int8.mod, UNSEEN) + 5


@pytest.mark.parametrize("per_channel", [False, True])
def test_integer_ops_need_no_data(per_channel):
    options = {"mode": "dynamic", "format": "qoperator", "per_channel": per_channel}
    module = checked(MODEL, None, **options)
    assert (operators(module.mod)["ConvInteger"], operators(module.mod)["MatMulInteger"]) == (5, 1)
    assert sqnr(MODEL, module.mod, UNSEEN) > 30
    assert sqnr(MODEL, ptqflow.quantize(MODEL, FEEDS, **options).mod, UNSEEN) > 40


@pytest.mark.parametrize(
    ("directions", "per_channel", "dtype"),
    list(itertools.product((1, 2), (False, True), ("int8", "uint8"))),
)
def test_an_lstm_becomes_dynamic(directions, per_channel, dtype):
    net = Net((1, 12), batch=7)
    weights = [net.normal(directions, 64, n, spread=0.3) for n in (12, 16)]
    way = "forward" if directions == 1 else "bidirectional"
    y = net.op("LSTM", net.x, *weights, net.normal(directions, 128), hidden_size=16, direction=way)
    model = net.model(y)
    module = ptqflow.quantize(
        model, None, mode="dynamic", per_channel=per_channel, weight_dtype=dtype
    )
    assert list(precisions(module).values()) == ["dynamic"]
    assert kernels(module.mod)["DynamicQuantizeLSTM"] == 1
    assert 30 < sqnr(model, module.mod, net.feeds()) < 70


def correlated_layers():
    net = Net((80, 4, 4))
    y = net.op("Flatten", net.op("GlobalMaxPool", net.conv(net.x, 80, 48, name="conv")))
    y = net.op("Gemm", y, net.normal(40, 48), transB=1, name="gemm")
    mixing = np.float32(net.rng.normal(size=(80, 12)))
    feeds = [
        {"x": np.einsum("ck,nkhw->nchw", mixing, np.float32(net.rng.normal(size=(1, 12, 4, 4))))}
        for _ in range(256)
    ]
    return net.model(net.linear(y, 40, 24, name="matmul")), feeds[:224], feeds[224:]


@pytest.mark.parametrize("symmetric", [True, False])
def test_compensated_int4_beats_nearest_rounding(symmetric):
    model, feeds, unseen = correlated_layers()
    options = {"mode": "weights", "weight_dtype": "int4", "weight_symmetric": symmetric}
    best, nearest = (
        checked(model, feeds, rounding=r, **options).mod for r in ("compensated", "nearest")
    )
    assert sqnr(model, best, unseen) > sqnr(model, nearest, unseen) + 3
    scales = [initializers(best)[f"{name}_scale"] for name in ("c1", "gemm", "matmul")]
    assert [scale.shape for scale in scales] == [(48, 3, 3, 3), (40, 2), (24, 2)]
    assert {scale.dtype.name for scale in scales} == {"float16"}
    assert stored_weights(best, "conv")[0].dtype.name == "int4"
    assert best.ByteSize() < model.ByteSize() / 4.5 and kernels(best)["MatMulNBits"] == 2


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("size", "dtype"), [(1e-9, "float32"), (1, "float16"), (1e7, "float32")])
def test_block_scales_are_stored_in_float16_only_if_it_holds_them(symmetric, size, dtype, tmp_path):
    """The first row is tiny or huge. A row or a block of zeros does not matter."""
    net = Net((256,))
    W = net.rng.normal(size=(256, 64)).astype("f4")
    W[:, 0] *= size
    W[:, 1], W[:32, 2] = 0, 0
    model = net.model(net.op("MatMul", net.x, net.const(W), name="layer"))
    options = {"mode": "weights", "weight_dtype": "int4", "weight_symmetric": symmetric}
    module = ptqflow.quantize(model, None, **options)
    assert initializers(module.mod)["layer_scale"].dtype == dtype
    (Q,) = session(module.mod).run(None, {"x": np.eye(256, dtype="f4")})
    assert (np.linalg.norm(Q - W, axis=0) <= 0.11 * np.linalg.norm(W, axis=0)).all()
    assert recovered(module, model, tmp_path)
    # A size budget counts these bytes too.
    mb = module.mod.ByteSize() / 1e6
    with pytest.raises(ptqflow.InputError, match="4-bit weights throughout"):
        ptqflow.quantize(model, net.feeds(8), budget_mb=mb - 0.0002, **options)
    assert ptqflow.quantize(model, net.feeds(8), budget_mb=mb + 0.0008, **options).mod


def test_blocked_int8_rounds_each_weight_within_half_of_its_blocks_step():
    model, _, unseen = correlated_layers()
    module = checked(model, None, mode="weights", block_size=16)
    qvalues, scale, _ = stored_weights(module.mod, "conv")
    steps = np.repeat(scale.astype("f4"), 16, axis=1)
    assert (np.abs(qvalues * steps - initializers(model)["c1"]) <= 0.5001 * steps).all()
    # The weights' own error: MatMulNBits would also round its input.
    exact = module.mod
    for entry in (a for node in exact.graph.node for a in node.attribute):
        if entry.name == "accuracy_level":
            entry.i = 0
    assert sqnr(model, exact, unseen) > 40 and not operators(exact)["QuantizeLinear"]


@pytest.mark.parametrize(("dtype", "min_db"), [("float16", 50), ("bfloat16", 30)])
def test_a_whole_model_in_half_precision(dtype, min_db):
    half = checked(MODEL, None, mode="float", float_dtype=dtype).mod
    assert operators(half)["Cast"] == 2
    assert {array.dtype.name for array in initializers(half).values()} == {dtype}
    (wanted,), evaluator, ours = (
        run(MODEL, UNSEEN[:3]),
        ReferenceEvaluator(half),
        Session(load_model(half)),
    )
    by_reference = np.concatenate([evaluator.run(None, feed)[0][0] for feed in UNSEEN[:3]])
    by_session = np.concatenate([ours.run(feed)["fc_0"][0] for feed in UNSEEN[:3]])
    assert by_session.dtype == np.float32 and min_db < decibels(wanted, by_session) < 90
    # The reference evaluator also sums in 16 bits.
    assert decibels(wanted, by_reference) > min_db - 15


def test_layers_left_out_of_int8_fall_back_to_half_precision():
    module = checked(MODEL, FEEDS, exclude=["expand", "fc"], float_dtype="float16")
    assert [name for name, p in precisions(module).items() if p == "float16"] == ["expand", "fc"]
    assert kernels(module.mod)["QLinearConv"] == 4 and sqnr(MODEL, module.mod, UNSEEN) > 40


def test_values_that_float16_cannot_hold_stay_float32():
    net = Net((16,))
    loud = net.op(
        "Mul",
        net.linear(net.x, 16, 16, name="quiet"),
        net.op("Exp", net.op("Add", net.x, net.const(12))),
    )
    model, feeds = net.model(net.linear(loud, 16, 4, name="loud")), net.feeds()
    module = checked(model, feeds, mode="float", float_dtype="float16")
    assert precisions(module) == {"quiet": "float16", "loud": "float"}
    assert sqnr(model, module.mod, feeds) > 35


def test_each_operator_takes_its_own_settings():
    entries = [
        {"match": "Conv", "per_channel": False},
        {"match": "last", "per_channel": True, "weight_dtype": "uint8", "weight_symmetric": False},
        {"match": "stem", "activation_dtype": "uint16", "method": "minmax"},
        {"match": "Gemm", "mode": "dynamic"},
    ]
    module = checked(MODEL, FEEDS, operators=entries)
    weights = {name: stored_weights(module.mod, name) for name in ("project", "last")}
    assert [(qvalues.dtype.name, scale.size) for qvalues, scale, _ in weights.values()] == [
        ("int8", 1),
        ("uint8", 16),
    ]
    grids = module._quantized.plan.tensor_qparams
    assert (grids["x"].scheme.dtype, grids["last_0"].scheme.dtype) == ("uint16", "uint8")
    assert grids["x"].scale == pytest.approx(np.ptp([feed["x"] for feed in FEEDS]) / 65535)
    assert precisions(module)["fc"] == "dynamic" and sqnr(MODEL, module.mod, UNSEEN) > 35


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_dtype": "int4"}, "mode to weights"),
        ({"mode": "float"}, "changes nothing"),
        ({"mode": "dynamic", "activation_dtype": "int16"}, "8 bits only"),
        ({"format": "qoperator", "activation_dtype": "int16"}, "format to qdq"),
        (
            {"format": "qoperator", "activation_dtype": "int8", "weight_dtype": "uint8"},
            "No QLinear",
        ),
        ({"target": "tensorrt", "activation_dtype": "uint8"}, "Valid values: auto, int8"),
        ({"target": "npu", "mode": "dynamic"}, "cannot take quantize.mode=dynamic"),
        (
            {"format": "qoperator", "operators": [{"match": "Add", "activation_dtype": "int8"}]},
            "whole model",
        ),
        ({"power_of_two": True}, "Target x86 cannot"),
        ({"operators": [{"mode": "float"}]}, "no `match`"),
        ({"operators": [{"match": "Conv", "metod": "mse"}]}, "Did you mean method"),
        ({"operators": [{"match": "nothing*"}]}, "matches no node"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(options, message):
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.quantize(MODEL, FEEDS, **options)


@pytest.mark.parametrize("kind", ["MatMul", "Gemm"])
@pytest.mark.parametrize("options", [{"mode": "weights"}, {"activation_dtype": "int16"}], ids=str)
def test_the_runtime_does_not_round_inputs_to_eight_bits_unasked(kind, options):
    net, gains = Net((64,)), np.float32([200] * 2 + [1] * 62)
    weight = net.const(net.rng.normal(size=(64, 32)) * (gains == 1)[:, None])
    model = net.model(net.op(kind, net.x, weight))
    feeds = [{"x": feed["x"] * gains} for feed in net.feeds()]
    assert (
        sqnr(model, checked(model, feeds, smooth="none", effort="fast", **options).mod, feeds) > 40
    )
