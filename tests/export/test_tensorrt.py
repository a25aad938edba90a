import numpy as np
import pytest
from nets import Net, operators
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

import ptqflow
from ptqflow.core.options import QuantizeOptions
from ptqflow.export.tensorrt import with_ranges, write_tables


def test_both_tables_read_back_and_the_providers_point_at_them(tmp_path):
    net = Net()
    model = net.model(net.op("Relu", net.conv(net.x, 3, 4, name="onnx::Conv"), name="end"))
    feeds = [{"x": feed["x"] - 2} for feed in net.feeds()]
    module = ptqflow.quantize(model, feeds, target="tensorrt")
    write_tables(
        tmp_path, with_ranges(module._calibrations["model"], QuantizeOptions(method="minmax")), 8601
    )

    header, *lines = (tmp_path / "calibration.cache").read_text().splitlines()
    cached = {
        name: 127 * np.frombuffer(bytes.fromhex(digits), ">f4")[0]
        for name, digits in (line.split(":") for line in lines)
    }
    table = TrtTable.GetRootAs((tmp_path / "calibration.flatbuffers").read_bytes(), 0)
    entries = map(table.Dict, range(table.DictLength()))
    flat = {entry.Key().decode(): float(entry.Value()) for entry in entries}
    assert header == "TRT-8601-EntropyCalibration2" and cached == pytest.approx(flat)
    assert flat["x"] == -min(feed["x"].min() for feed in feeds)
    shipped = ptqflow.ONNXModule(tmp_path / "model.onnx").mod
    assert flat.keys() == {"x", *(node.output[0] for node in shipped.graph.node)}
    assert operators(shipped) == {"Conv": 1, "Relu": 1}

    (name, options), *others = ptqflow.tensorrt_providers(shipped, tmp_path / "calibration.cache")
    assert (name, len(others)) == ("TensorrtExecutionProvider", 2)
    assert options == {
        "trt_int8_enable": True,
        "trt_engine_cache_path": str(tmp_path),
        "trt_int8_calibration_table_name": "calibration.cache",
        "trt_int8_use_native_calibration_table": True,
    }
    assert ptqflow.tensorrt_providers(module.mod)[0][1] == {"trt_int8_enable": True}
    with pytest.raises(ptqflow.InputError, match="own scales"):
        ptqflow.tensorrt_providers(module.mod, tmp_path / "calibration.cache")


@pytest.mark.parametrize(("dtype", "flag"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_the_providers_enable_the_type_of_a_layer_that_is_left_in_half_precision(dtype, flag):
    net = Net()
    model = net.model(net.conv(net.stem(), 8, 8))
    options = {"target": "tensorrt", "exclude": ["stem"], "float_dtype": dtype, "effort": "fast"}
    module = ptqflow.quantize(model, net.feeds(8), **options)
    wanted = {"trt_int8_enable": True, f"trt_{flag}_enable": True}
    assert ptqflow.tensorrt_providers(module.mod)[0][1] == wanted


def test_a_cache_that_onnx_runtime_would_misread_is_refused(tmp_path):
    net = Net()
    model = net.model(net.conv(net.x, 3, 4, name="logits:"))
    for name in ("calibration.cache", "calibration.flatbuffers"):
        (tmp_path / name).touch()
    assert ptqflow.tensorrt_providers(model, tmp_path / "calibration.flatbuffers")
    with pytest.raises(ptqflow.InputError, match=r"Give it calibration\.flatbuffers"):
        ptqflow.tensorrt_providers(model, tmp_path / "calibration.cache")
