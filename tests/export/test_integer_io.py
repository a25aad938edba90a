"""A model that takes and gives integers computes what the one with float edges does."""

import json

import numpy as np
import onnx
import pytest
from nets import Net, metadata, residual_net, session

import ptqflow
from ptqflow.cli import main
from ptqflow.export.bundle import write_model
from ptqflow.export.options import ExportOptions
from ptqflow.graph.files import hash_model


def forked():
    """Two layers and a Shape read the input. One output feeds another, and one is an index."""
    net = Net()
    y = net.op("Add", net.stem(), net.conv(net.x, 3, 8))
    rows = net.op(
        "Reshape", y, net.op("Concat", net.op("Shape", net.x, end=1), net.ints(-1), axis=0)
    )
    scores = net.linear(rows, 8 * 144, 10)
    model = net.model(y, scores, best := net.op("ArgMax", scores, axis=1))
    model.graph.output[2].CopyFrom(onnx.helper.make_tensor_value_info(best, 7, ("N", 1)))
    model.graph.output[1].CopyFrom(onnx.helper.make_tensor_value_info(scores, 1, ("N", 10)))
    return net, model


def assert_same(floats, integers, feed):
    onnx.checker.check_model(integers, full_check=True)
    scales = json.loads(metadata(onnx.load(integers))["ptqflow.integer_io"])
    grid, limits = scales["inputs"]["x"], np.iinfo(scales["inputs"]["x"]["dtype"])
    codes = np.rint(feed["x"] / np.float32(grid["scale"])) + grid["zero_point"]
    codes = codes.clip(limits.min, limits.max).astype(limits.dtype)
    before, after = session(floats, fuse=False), session(integers, fuse=False)
    names = [port.name for port in before.get_outputs()]
    for name, wanted, got in zip(
        names, before.run(names, feed), after.run(names, {"x": codes}), strict=True
    ):
        if wanted.dtype.kind == "f":
            grid = scales["outputs"][name]
            assert got.dtype == grid["dtype"]
            got = (got.astype("f") - grid["zero_point"]) * np.float32(grid["scale"])
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (residual_net, {"target": "rknn"}),
        (forked, {"target": "npu"}),
        (forked, {"target": "qnn", "activation_dtype": "uint16"}),
    ],
)
def test_the_scales_give_the_float_edged_models_results(make, options, tmp_path):
    net, model = make()
    module = ptqflow.quantize(model, net.feeds(16), effort="fast", mode="static", **options)
    module.export(floats := tmp_path / "floats.onnx")
    module.export(integers := tmp_path / "io.onnx", integer_io=True, input_shapes=[(1, 3, 12, 12)])
    assert_same(floats, integers, net.feeds(1)[0])


def test_float_edges_are_refused(tmp_path):
    net, model = residual_net()
    module, out = ptqflow.ONNXModule(model), tmp_path / "io.onnx"
    with pytest.raises(ptqflow.InputError, match="Input x is not quantized"):
        module.export(out, integer_io=True)
    module = ptqflow.quantize(model, net.feeds(16), target="tensorrt", effort="fast")
    with pytest.raises(ptqflow.InputError, match="Output fc_0 is not quantized"):
        module.export(out, integer_io=True)
    with pytest.raises(ptqflow.InputError, match="both set the input"):
        module.export(out, integer_io=True, fold_preprocessing=True)
    assert not any(tmp_path.iterdir())


def test_the_command_and_the_export_stage_write_integer_edges(tmp_path):
    net, model = residual_net()
    onnx.save(model, source := tmp_path / "model.onnx")
    np.save(data := tmp_path / "x.npy", np.concatenate([feed["x"] for feed in net.feeds()]))
    words = ["quantize", str(source), str(data), "--target", "npu", "--effort", "fast"]
    for name, is_integer in ("floats", "false"), ("io", "true"):
        settings = f"-Sexport.integer_io={is_integer}", "-Sevaluate.latency_runs=2"
        main([*words, *settings, "-o", str(tmp_path / f"{name}.onnx")])
    assert_same(tmp_path / "floats.onnx", tmp_path / "io.onnx", net.feeds(1)[0])

    (export := tmp_path / "export").mkdir()
    evaluation = {"hashes": {"quantized_model": hash_model(floats := tmp_path / "floats.onnx")}}
    evaluation["versions"] = {"onnx": "1", "onnxruntime": "1"}
    write_model(export, floats, None, ExportOptions(integer_io=True), evaluation)
    assert_same(floats, export / floats.name, net.feeds(1)[0])
    stated = metadata(onnx.load(export / floats.name))["ptqflow.integer_io"]
    assert json.loads((export / "scales.json").read_text()) == json.loads(stated)
