"""The vendors' own toolchains take each model whole, and compute what ptqflow reports."""

import json
import subprocess

import numpy as np
import pytest
from chip_nets import (
    FP8,
    MIXED,
    MODELS,
    detector,
    hard_swish,
    python_of,
    relu6,
    text_encoder,
    transformer,
)
from mask_nets import encoder, masked_net, max_pooling, mean_by_shares, mean_pooling
from nets import Net, precisions

import ptqflow
from ptqflow.backends.targets import TARGETS, qnn
from ptqflow.evaluation.runtimes import RuntimeOptions
from ptqflow.export.context import write_context
from ptqflow.export.gate import check_runtime


def evaluated(make, target, htp_arch=73, **options):
    model, feeds = make()
    module = ptqflow.quantize(model, feeds[:32], target=target, **options)
    python = python_of("rknn" if target == "rknn" else "vendors")
    return module, module.evaluate(
        feeds[32:], latency_runs=3, runtime_python=python, htp_arch=htp_arch
    )


def assert_agrees(runtime, min_db=18):
    assert runtime["accepted"] and runtime["samples"] == 8
    assert runtime["sqnr_db"] == pytest.approx(runtime["simulated_sqnr_db"], abs=2)
    assert runtime["sqnr_db"] > min_db


# Some nodes are held at 8 bits too, since 16 throughout can be predicted to be faster.
BOTH_WIDTHS = {"operators": [{"match": "*[08]", "activation_dtype": "uint8"}, *MIXED["operators"]]}
# These widths ignore the error. In the detector they leave little of what varies in the scores.
BOTH_WIDTHS["min_sqnr_db"] = None


@pytest.mark.full
@pytest.mark.parametrize("make", [*MODELS, text_encoder])
@pytest.mark.parametrize("options", [{}, BOTH_WIDTHS], ids=["default", "mixed"])
def test_the_htp_runs_every_node_and_no_float_layer(make, options):
    runtime = evaluated(make, "qnn", 69 if options else 73, **options)[1]["runtime"]
    assert_agrees(runtime)
    assert not runtime["fallbacks"] and runtime["kind"] == "emulator"
    # In 8 bits the detector is predicted under qnn's 20 dB, so its head gets 16 by default.
    has_16_bits = options or make is detector
    assert set(runtime["layers"]) == ({"uint8", "uint16"} if has_16_bits else {"uint8"})


@pytest.mark.full
@pytest.mark.parametrize("target", ["qnn", "openvino"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: encoder("times the lowest float"),
        lambda: encoder("subtracted"),
        lambda: encoder("merged into causal"),
        lambda: encoder("given as a bias"),
        lambda: masked_net(mean_pooling, False),
        lambda: masked_net(mean_by_shares, False),
        lambda: masked_net(max_pooling, False),
    ],
)
def test_a_mask_that_calibration_saw_as_all_ones_hides_padding(make, target):
    assert_agrees(evaluated(make, target, effort="fast")[1]["runtime"], 25)


@pytest.mark.full
def test_the_htps_silent_fault_fails_the_gate(monkeypatch):
    monkeypatch.setattr(qnn.nodes, "write_clamp", lambda *_: None)
    figures = evaluated(hard_swish, "qnn")[1]
    assert figures["sqnr_db"] > 30 and figures["runtime"]["accepted"]
    with pytest.raises(ptqflow.InputError, match="where the simulation has"):
        check_runtime(figures, 3)


@pytest.mark.full
def test_the_htp_gets_a_pads_fill_value_right():
    def padded():
        net = Net()
        y = net.op("Pad", net.stem(), net.ints(0, 0, 1, 1, 0, 0, 1, 1), net.const(-3))
        return net.model(net.conv(y, 8, 8)), net.feeds(40)

    assert_agrees(evaluated(padded, "qnn")[1]["runtime"], 30)


@pytest.mark.full
def test_a_node_that_the_htp_lacks_is_named():
    def with_a_sinh():
        net = Net()
        y = net.op("Sinh", net.stem(), name="odd")
        return net.model(net.conv(y, 8, 8)), net.feeds(40)

    assert evaluated(with_a_sinh, "qnn")[1]["runtime"]["fallbacks"]["odd"] == "Sinh"


@pytest.mark.full
@pytest.mark.parametrize("integer_io", [False, True])
def test_a_context_binary_is_compiled_for_fixed_sizes_only(integer_io, tmp_path):
    model, feeds = transformer()
    module = ptqflow.quantize(model, feeds[:32], target="qnn")
    arguments = TARGETS["qnn"], RuntimeOptions(runtime_python=python_of("vendors"))
    module.export(path := tmp_path / "model.onnx")
    with pytest.raises(ptqflow.InputError, match=r"Set export\.input_shapes"):
        write_context(tmp_path / "context", path, *arguments)
    shapes = [array.shape for array in feeds[0].values()]
    module.export(path, True, input_shapes=shapes, integer_io=integer_io)
    write_context(tmp_path / "context", path, *arguments)
    wrapper = ptqflow.ONNXModule(tmp_path / "context/model.onnx").mod
    (binary,) = (tmp_path / "context").glob("*.bin")
    assert [node.op_type for node in wrapper.graph.node] == ["EPContext"]
    assert binary.name.encode() in [entry.s for entry in wrapper.graph.node[0].attribute]
    assert binary.stat().st_size > 8 * 32 * 32


@pytest.mark.full
@pytest.mark.parametrize("make", MODELS)
def test_openvino_runs_every_layer_on_integers_and_times_it(make):
    module, figures = evaluated(make, "openvino")
    assert_agrees(figures["runtime"], 28)
    assert figures["runtime"]["layers"]["uint8"] >= len(precisions(module))
    assert not figures["latency_is_host_only"] and figures["latency_runs"] == 3


@pytest.mark.full
@pytest.mark.parametrize("make", [relu6, detector, transformer])
@pytest.mark.parametrize(("options", "dtype"), [({}, "int8"), (FP8, "float8")], ids=["int8", "fp8"])
def test_tensorrt_builds_every_layer_in_8_bits(make, options, dtype):
    # Left to itself, the solver keeps relu6's last layer out of FP8.
    fixed = {"operators": [{"match": "*", "mode": "static"}], "min_sqnr_db": None}
    module, figures = evaluated(make, "tensorrt", **options, **(fixed if options else {}))
    runtime = figures["runtime"]
    assert runtime["accepted"] and "sqnr_db" not in runtime and figures["latency_is_host_only"]
    assert runtime["layers"] == {dtype: len(precisions(module))}


@pytest.mark.full
def test_tensorrt_builds_a_sensitive_layer_in_float16():
    def with_a_logarithm():
        net = Net((16, 32))
        # With weights of one sign this would be a filter bank, which stays in float32.
        weights = net.const(net.rng.normal(size=(32, 32)) * np.eye(32))
        y = net.op("Log", net.op("Abs", net.op("MatMul", net.op("Exp", net.x), weights)))
        return net.model(net.linear(y, 32, 32)), net.feeds(40, reach=8)

    layers = evaluated(with_a_logarithm, "tensorrt")[1]["runtime"]["layers"]
    assert layers == {"float16": 1, "int8": 1}


@pytest.mark.rknn
@pytest.mark.parametrize("make", [relu6, detector, hard_swish])
def test_rockchip_keeps_the_scales(make):
    runtime = evaluated(make, "rknn")[1]["runtime"]
    assert_agrees(runtime)
    assert runtime["sqnr_db"] == pytest.approx(runtime["simulated_sqnr_db"], abs=0.5)
    assert set(runtime["layers"]) == {"int8"}


@pytest.mark.rknn
def test_rockchip_takes_a_float_layer_beside_a_residual():
    runtime = evaluated(relu6, "rknn", exclude=["expand"])[1]["runtime"]
    assert_agrees(runtime)
    assert runtime["layers"]["float16"] == 1


@pytest.mark.rknn
def test_rockchip_takes_an_output_that_is_also_read():
    def with_features():
        net = Net()
        return net.model(features := net.stem(), net.conv(features, 8, 8)), net.feeds(40)

    assert_agrees(evaluated(with_features, "rknn")[1]["runtime"], 30)


@pytest.mark.rknn
@pytest.mark.parametrize("integer_io", [False, True])
def test_the_exports_script_converts_the_model(integer_io, tmp_path):
    model, feeds = relu6()
    module = ptqflow.quantize(model, feeds, target="rknn")
    module.export(tmp_path / "model.onnx", integer_io=integer_io)
    TARGETS["rknn"].backend.export(tmp_path / "model.onnx", tmp_path)
    command = [python_of("rknn"), "convert_rknn.py", "--platform", "rk3566"]
    subprocess.run(command, cwd=tmp_path, check=True)
    content = (tmp_path / "model.rknn").read_bytes()
    assert content.startswith(b"RKNN") and json.dumps(["rk3566"]).encode() in content
