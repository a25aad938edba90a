"""Inputs that have an initializer as their default."""

import numpy as np
import onnx
import pytest
from nets import EXAMPLE, FASHION, Net, precisions, recovered, residual_net, size_share, sqnr
from onnx import helper, numpy_helper

import ptqflow
from ptqflow.cli import main

WIDTH, RANK = 64, 4


def optional(net, name, default, shape=None):
    net.constants.append(numpy_helper.from_array(np.float32(default), name))
    return net.input(name, np.shape(default) if shape is None else shape)


def adapted(rank="rank", batch="N"):
    """Three layers, with a LoRA adapter beside the second. By default it adds nothing."""
    net, size = Net((WIDTH,), batch=batch), 0 if rank == "rank" else rank
    down = optional(net, "down", np.zeros((WIDTH, size)), (WIDTH, rank))
    up = optional(net, "up", np.zeros((size, WIDTH)), (rank, WIDTH))
    x = net.op("Relu", net.linear(net.x, WIDTH, WIDTH, name="first"))
    side = net.op("MatMul", net.op("MatMul", x, down), up)
    x = net.op("Add", net.linear(x, WIDTH, WIDTH, name="second"), side)
    model = net.model(net.linear(net.op("Relu", x), WIDTH, WIDTH, name="third"))
    # Large enough to overflow any range that was calibrated without it.
    arrays = net.rng.normal(0, 0.5, (2, WIDTH * RANK)).astype(np.float32)
    return (
        net,
        model,
        {"down": arrays[0].reshape(WIDTH, RANK), "up": arrays[1].reshape(RANK, WIDTH)},
    )


def list_weights(model):
    known = {port.name for port in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if tensor.name not in known
    )
    return model


def inputs(model):
    return [port.name for port in model.graph.input]


@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        ("rank", {}),
        (RANK, {"mode": "static"}),
        ("rank", {"target": "qnn"}),
        (RANK, {"target": "npu"}),
    ],
    ids=str,
)
def test_an_input_that_no_sample_gave_works_when_it_is_given(rank, settings, tmp_path):
    net, model, adapter = adapted(rank)
    module = ptqflow.quantize(model, net.feeds(), **settings)
    assert inputs(module.mod) == ["x", "down", "up"] and module.input_names == ["x"]
    for feeds in (net.feeds(8), [feed | adapter for feed in net.feeds(8)]):
        assert sqnr(model, module.mod, feeds, fuse=False) > 25
    assert precisions(module)["first"] != "float" and recovered(module, model, tmp_path)


@pytest.mark.parametrize("batch", ["N", 4])
def test_samples_may_give_it_beside_their_rows(batch):
    net, model, adapter = adapted(batch=batch)
    stack = np.concatenate([feed["x"] for feed in net.feeds(64)])
    module = ptqflow.quantize(model, {"x": stack} | adapter, mode="static", effort="fast")
    assert set(precisions(module).values()) == {"integer"}
    assert sqnr(model, module.mod, [feed | adapter for feed in net.feeds(8)]) > 25


def test_some_samples_may_give_it():
    net, model, adapter = adapted()
    feeds = [feed | (adapter if n % 2 else {}) for n, feed in enumerate(net.feeds())]
    module = ptqflow.quantize(model, feeds)
    assert module.evaluate(feeds, latency_runs=2)["samples"] == 32
    assert sqnr(model, module.mod, feeds) > 25


def test_one_with_a_row_for_each_sample_is_cut_like_the_others():
    net = Net((WIDTH,))
    gain = optional(net, "gain", np.ones((1, WIDTH)), ("N", WIDTH))
    model = net.model(net.linear(net.op("Mul", net.x, gain), WIDTH, WIDTH))
    x, gains = net.rng.random((2, 3, WIDTH), np.float32)
    fed = list(ptqflow.CalibrationReader(model, {"x": x, "gain": gains}))
    np.testing.assert_array_equal([feed["gain"] for feed in fed], gains[:, None])


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "dynamic"},
        {"mode": "weights", "weight_dtype": "int4"},
        {"mode": "float", "float_dtype": "float16"},
    ],
    ids=str,
)
def test_a_large_default_is_not_rounded(settings):
    net = Net((WIDTH, WIDTH))
    offset = optional(net, "offset", default := net.rng.random((WIDTH, WIDTH)))
    model = net.model(net.op("Add", net.linear(net.x, WIDTH, WIDTH), offset))
    quantized = ptqflow.quantize(model, None, **settings).mod
    (stored,) = (tensor for tensor in quantized.graph.initializer if tensor.name == "offset")
    np.testing.assert_array_equal(numpy_helper.to_array(stored), np.float32(default), strict=True)
    assert (
        sqnr(model, quantized, [feed | {"offset": -np.float32(default)} for feed in net.feeds(2)])
        > 18
    )


def test_a_pinned_one_becomes_a_constant():
    net = Net((WIDTH,))
    scaled = net.op("Mul", net.x, optional(net, "gain", 1))
    model = net.model(net.linear(scaled, WIDTH, WIDTH, name="layer"))
    with pytest.raises(ptqflow.InputError, match=r"depends on gain, an optional.*\n.*model.pin"):
        ptqflow.quantize(model, net.feeds(), target="npu")
    module = ptqflow.quantize(model, net.feeds(), target="npu", pin={"gain": 1})
    assert inputs(module.mod) == ["x"] and precisions(module) == {"layer": "integer"}


@pytest.mark.parametrize("ir_version", [3, 9])
def test_weights_that_an_export_lists_as_inputs_are_quantized(ir_version):
    net, model = residual_net()
    wanted = ptqflow.quantize(model, feeds := net.feeds(16), effort="fast").mod
    list_weights(model).ir_version = ir_version
    assert ptqflow.quantize(model, feeds, effort="fast").mod.graph == wanted.graph


def test_among_listed_weights_an_input_with_a_free_size_stays():
    _, model, _ = adapted()
    quantized = ptqflow.quantize(list_weights(model), None, mode="dynamic").mod
    assert inputs(quantized) == ["x", "down", "up"] and size_share(quantized, model) < 0.4


def test_an_image_model_keeps_its_temperature(tmp_path):
    model = onnx.load(EXAMPLE)
    (scores,) = (port.name for port in model.graph.output)
    model.graph.node[-1].output[0] = "raw"
    model.graph.node.append(helper.make_node("Div", ["raw", "temperature"], [scores]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1), "temperature"))
    model.graph.input.append(helper.make_tensor_value_info("temperature", 1, ()))
    onnx.save(model, tmp_path / "m.onnx")
    arguments = [tmp_path / "m.onnx", FASHION / "calibration", "-o", tmp_path / "out.onnx"]
    limits = ["-S", "data.max_calibration=32", "-S", "data.max_evaluation=16"]
    quick = ["--effort", "fast", "-S", "evaluate.latency_runs=2"]
    main(["quantize", *map(str, arguments), "--recipe", "fashion", *limits, *quick])
    assert inputs(onnx.load(tmp_path / "out.onnx"))[-1] == "temperature"
