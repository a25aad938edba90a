"""Every call that a release took is still taken, and means the same."""

import ast
import importlib.metadata
import inspect
import pkgutil
import re
import zipfile

import pytest
from released.frozen import RELEASES

import ptqflow
import ptqflow.stages
from ptqflow.cli import main

SIGNATURES = {
    "quantize": "model, samples, *, tuning=None, **options",
    "recover": "model, plan",
    "capabilities": "target='x86', model=None",
    "load_encrypted": "path, password, key=None",
    "tensorrt_providers": "model, table=None",
    "CalibrationReader": "model, source, recipe=None, *, normalized=True, skip_broken=False",
    "CalibrationReader.__iter__": "self",
    "CalibrationReader.__len__": "self",
    "CalibrationReader.get_next": "self",
    "CalibrationReader.rewind": "self",
    "CalibrationReader.set_range": "self, start_index, end_index",
    "ONNXModule": "model, *, pin=None, states=None",
    "ONNXModule.calibrate": "self, calib_data, use_cuda=True, reset=True, **options",
    "ONNXModule.copy": "self",
    "ONNXModule.evaluate": "self, data, postprocess=None, metrics=None, **options",
    "ONNXModule.export": "self, f='./model.onnx', force_overwrite=False, is_tensorrt=False, "
    "uuid=None, encrypt_password=None, *, fold_preprocessing=False, input_shapes=None",
    "ONNXModule.get_inference_function": "self, providers=None, opt_level=0",
    "ONNXModule.inspect_tensors": "self, data=None, operators=(), samples=(0,), "
    "kind='activations', save_to=None",
    # The changelog has the upgrade step for these defaults.
    "ONNXModule.quantize": "self, activation_dtype='auto', kernel_dtype=None, per_channel=True, "
    "calib_method='mse', quant_type='auto', *, tuning=None, **options",
    "ONNXModule.save_plan": "self, folder",
    "ONNXModule.set_tensors": "self, tensors",
    "data.list_images": "folder",
    "data.read_image": "path",
    "arithmetic.QuantizedTensor": "codes, scale, zero_point",
    "arithmetic.dequantize": "codes, scale, zero_point, axis=None",
    "arithmetic.quantize": "values, scale, zero_point, dtype=None, axis=None",
    "arithmetic.quantize_tensor": "values, dtype='int8', symmetric=True, axis=None",
    "arithmetic.scale_and_zero_point": "low, high, dtype='uint8', symmetric=False",
    "arithmetic.to_bfloat16": "values",
    "arithmetic.to_float16": "values",
    "stages.stage": "name",
    "stages.configure": "root",
    "stages.preprocess": "model, data, preprocess, out",
    "stages.calibrate": "calibrate, prepared, out",
    "stages.quantize": "target, quantize, task, prepared, calibrated, out",
    "stages.evaluate": "model, quantize, task, evaluate, prepared, calibrated, quantized, out",
    "stages.export": "model, quantize, export, prepared, calibrated, quantized, report, out",
}
PROPERTIES = """graphs input_count input_dtypes input_names input_shapes ir_version is_calibrated
is_quantized is_quantized_for_tensorrt mod output_count output_dtypes output_names output_shapes
summary""".split()
OTHERS = {"InputError", "arithmetic", "data", "record", "stages.Section"}
FLAGS = {
    "init": "--model --calibration --evaluation --classes --recipe",
    "upgrade": "",
    "inspect": "--target --nodes",
    "quantize": "-o --output --force --recipe --evaluation --classes --target --effort -S --set "
    "--max-drop --min-sqnr-db --report",
    "profile": "-o --output --force --target",
    "compare": "--point",
    "sync": "",
    "gc": "",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_parameters(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    today = inspect.signature(pkgutil.resolve_name(f"ptqflow:{name}")).parameters
    for place, (key, was) in enumerate(released.items()):
        assert (today[key].kind, today[key].default) == (was.kind, was.default)
        assert was.kind >= was.KEYWORD_ONLY or list(today)[place] == key
    for added in (today[key] for key in today.keys() - released.keys()):
        assert added.default is not added.empty or added.kind == added.VAR_KEYWORD


def test_every_public_name_is_listed_here():
    offered = set(ptqflow.__all__)
    for module in ("arithmetic", "data", "stages"):
        offered |= {f"{module}.{name}" for name in getattr(ptqflow, module).__all__}
    for owner in ("ONNXModule", "CalibrationReader"):
        offered |= {f"{owner}.{name}" for name in dir(getattr(ptqflow, owner)) if name[0] != "_"}
    listed = {name for name in SIGNATURES if "__" not in name}
    assert offered == listed | OTHERS | {f"ONNXModule.{name}" for name in PROPERTIES}
    for name in PROPERTIES:
        assert isinstance(getattr(ptqflow.ONNXModule, name), property)
    assert issubclass(ptqflow.InputError, ValueError)


def test_the_version_is_the_installed_one():
    assert ptqflow.__version__ == importlib.metadata.version("ptqflow")


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize(
    "script", ["configure", "preprocess", "calibrate", "quantize", "evaluate", "export"]
)
def test_a_released_script_finds_its_names_and_its_calls_fit(script):
    with zipfile.ZipFile(RELEASES["0.2.0"] / "project.zip") as archive:
        tree = ast.parse(archive.read(f"stages/{script}.py"))
    names, checked = {}, 0
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), script, "exec"), names)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        callee = ast.unparse(call.func)
        if re.fullmatch(r"[\w.]+", callee) and callee.partition(".")[0] in names.keys() - {"Path"}:
            inspect.signature(eval(callee, names)).bind(*range(len(call.args)))
            checked += 1
    assert checked
