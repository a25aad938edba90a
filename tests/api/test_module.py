import subprocess
import sys

import numpy as np
import onnx
import pytest
from nets import EXAMPLE, FASHION, Net, operators, precisions, residual_net, sqnr

import ptqflow

NET, MODEL = residual_net()
FEEDS = NET.feeds()


def test_two_calibrations_equal_one_on_all_the_data():
    whole, parts = ptqflow.ONNXModule(MODEL), ptqflow.ONNXModule(MODEL)
    whole.calibrate(iter(FEEDS))
    parts.calibrate(iter(FEEDS[:20]))
    parts.calibrate(iter(FEEDS[20:]), reset=False)
    for module in (whole, parts):
        assert module.is_calibrated and not module.is_quantized
        module.quantize("uint8", calib_method="minmax")
    assert whole.mod == parts.mod and sqnr(MODEL, whole.mod, FEEDS) > 35


def test_without_calibration_only_dynamic_is_possible():
    module = ptqflow.ONNXModule(MODEL)
    with pytest.raises(ptqflow.InputError, match="Call calibrate"):
        module.quantize(quant_type="static")
    module.quantize(per_channel=True)
    assert precisions(module)["fc"] == "dynamic" and operators(module.mod)["QuantizeLinear"] == 0
    assert sqnr(MODEL, module.mod, FEEDS) > 30


def test_export_guards_existing_files_and_the_source(tmp_path):
    onnx.save(MODEL, tmp_path / "float.onnx")
    module = ptqflow.quantize(tmp_path / "float.onnx", FEEDS, effort="fast")
    module.export(tmp_path / "new/int8")
    assert onnx.load(tmp_path / "new/int8.onnx").graph == module.mod.graph
    with pytest.raises(ptqflow.InputError, match="exists"):
        module.export(tmp_path / "new/int8.onnx")
    module.export(tmp_path / "new/int8.onnx", force_overwrite=True)
    with pytest.raises(ptqflow.InputError, match="never written to"):
        module.export(tmp_path / "float.onnx", force_overwrite=True)
    assert onnx.load(tmp_path / "float.onnx") == MODEL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metod": "mse"}, "Did you mean method"),
        ({"target": "gpu"}, "x86, x86-vnni, arm64"),
        ({"per_channel": "yes"}, "true, false"),
        ({"providers": ["Cuba"]}, "auto, cpu, cuda"),
    ],
)
def test_wrong_options_name_the_valid_ones(options, message):
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.quantize(MODEL, FEEDS, **options)


def test_importing_the_library_loads_no_workflow_tool():
    tools = {"hydra", "omegaconf", "mlflow", "dvc", "torch"}
    code = f"import sys, ptqflow; print({tools} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_sequence_output_is_compared_part_by_part():
    net = Net()
    model = net.model(net.op("SequenceConstruct", net.stem()))
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_sequence_value_info(model.graph.output[0].name, 1, None)
    )
    assert ptqflow.quantize(model, net.feeds(), budget_sqnr_db=30).summary["tuning"]["sqnr_db"] < 80


def test_class_folders_label_a_budget_and_absent_operators_may_be_listed():
    options = {"recipe": "fashion", "effort": "fast", "include": ["Conv", "MatMul"]}
    module = ptqflow.quantize(EXAMPLE, FASHION / "calibration", budget_drop=5, **options)
    assert (
        module.summary["tuning"]["drop"] <= 5 and list(precisions(module).values())[-1] == "float"
    )


def test_more_calibration_data_is_read_like_the_first():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 1, 28, 28), np.uint8)
    module = ptqflow.ONNXModule(EXAMPLE)
    module.calibrate(pixels[:4], recipe="fashion", normalized=False)
    module.calibrate(np.float32(pixels[4:]), reset=False)
    assert module._calibrations["model"].statistics["image"].maximum == pytest.approx(
        (1 - 0.286) / 0.353
    )
