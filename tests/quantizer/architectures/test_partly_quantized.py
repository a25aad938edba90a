"""Models in which another tool, or an earlier run, has quantized some layers."""

import numpy as np
import onnx
import pytest
from nets import Net, initializers, kernels, precisions, recovered, residual_net, sqnr
from onnxruntime import quantization

import ptqflow


def codes(model):
    arrays = initializers(model).values()
    return {a.tobytes() for a in arrays if a.dtype.itemsize == 1 and a.ndim > 1}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "ours", "trained"])
def test_float_layers_are_quantized_and_the_others_keep_their_integers(form, tmp_path):
    net, model = residual_net()
    done, path = ["stem", "expand"], tmp_path / "partly.onnx"
    if form == "ours":
        ptqflow.quantize(model, net.feeds(), include=done, mode="static").export(path)
    elif form == "dynamic":
        quantization.quantize_dynamic(
            model, path, nodes_to_quantize=done, weight_type=quantization.QuantType.QUInt8
        )
    else:
        quantization.quantize_static(
            model,
            path,
            ptqflow.CalibrationReader(model, net.feeds()),
            quantization.QuantFormat.QOperator
            if form == "QOperator"
            else quantization.QuantFormat.QDQ,
            nodes_to_quantize=done,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"AddQDQPairToWeight": form == "trained"},
        )
    partly = onnx.load(path)
    module = ptqflow.quantize(path, net.feeds(), mode="static")
    # The dynamic quantizer splits a Gemm, and renames it.
    last = "fc_MatMul" if form == "dynamic" else "fc"
    assert list(precisions(module)) == ["depthwise", "project", "last", last]
    assert codes(partly) <= codes(module.mod) and sqnr(partly, module.mod, net.feeds()) > 30
    assert kernels(module.mod)["QLinearConv"] == kernels(partly)["QLinearConv"] + 3
    assert module.evaluate(net.feeds(4), latency_runs=2)["weighted_layers"] == 6
    assert recovered(module, path, tmp_path / "plan")


def test_quantizers_with_no_zero_point_are_left_alone():
    net = Net((32,), opset=21)
    step = net.const(0.01)
    x = net.op("DequantizeLinear", net.op("QuantizeLinear", net.op("Abs", net.x), step), step)
    weight = net.op(
        "DequantizeLinear", net.const(net.rng.integers(-60, 60, (32, 32)), np.int8), step
    )
    model = net.model(net.linear(net.op("Tanh", net.op("MatMul", x, weight)), 32, 32))
    quantized = ptqflow.quantize(model, net.feeds(), activation_dtype="int8").mod
    assert codes(model) < codes(quantized) and sqnr(model, quantized, net.feeds()) > 30
