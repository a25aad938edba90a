import numpy as np
import onnx
import pytest
from nets import Net, run

from ptqflow import InputError
from ptqflow.data.files.text import read_yaml
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Batch, Samples
from ptqflow.export.horizon import write_horizon


@pytest.fixture
def export(tmp_path):
    def write(model, **saving):
        onnx.save(model, tmp_path / "net.onnx", **saving)
        samples = Samples.write([Batch({"x": np.zeros((1, 3, 12, 12), np.uint8)}, ["a"], [None])])
        recipe = Recipe(size=(12, 12), layout="nchw")
        write_horizon(tmp_path / "horizon", tmp_path / "net.onnx", samples, recipe, "bayes")
        return tmp_path / "horizon"

    return write


def model_of(opset=11, ir_version=7, batch=1, outputs=1):
    net = Net(opset=opset, batch=batch)
    stem = net.stem()
    model = net.model(*(net.op("Relu", stem) for _ in range(outputs)))
    model.ir_version = ir_version
    return model


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_model_within_the_limits_is_copied_without_a_word(batch, export, tmp_path, warnings_of):
    folder = export(model_of(batch=batch, outputs=32))
    assert (folder / "net.onnx").read_bytes() == (tmp_path / "net.onnx").read_bytes()
    assert read_yaml(folder / "config.yaml")["input_parameters"]["input_shape"] == "1x3x12x12"
    assert not warnings_of()


@pytest.mark.parametrize(
    ("past", "cause"),
    [({"opset": 12}, "opset 12"), ({"ir_version": 8}, "IR version 8"), ({"outputs": 33}, "33 out")],
)
def test_each_limit_has_its_warning(past, cause, export, warnings_of):
    export(model_of(**past))
    (warning,) = warnings_of().splitlines()
    assert cause in warning


def test_inputs_that_the_config_would_misdescribe_are_refused(export, tmp_path):
    with pytest.raises(InputError, match=r"batch of 1, .* fixed at 4"):
        export(model_of(batch=4))
    net = Net(opset=11)
    with pytest.raises(InputError, match=r'one input.*"gain"'):
        export(net.model(net.op("Mul", net.stem(), net.input("gain", (1,)))))
    assert not (tmp_path / "horizon").exists()


@pytest.mark.parametrize("external", [False, True])
def test_the_copy_has_no_stack_trace_and_computes_the_same(external, export, tmp_path):
    model, feeds = model_of(), Net().feeds(2)
    model.graph.node[0].doc_string = "/home/ada/net.py(7): forward"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/ada")
    folder = export(model, save_as_external_data=external, location="w", size_threshold=0)
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not [file for file in files if b"/home/ada" in file.read_bytes()]
    assert b"/home/ada" in (tmp_path / "net.onnx").read_bytes()
    copy = onnx.load(folder / "net.onnx", load_external_data=False)
    assert (copy.ir_version, copy.opset_import) == (7, model.opset_import)
    assert {bool(tensor.external_data) for tensor in copy.graph.initializer} == {external}
    np.testing.assert_array_equal(
        run(folder / "net.onnx", feeds), run(tmp_path / "net.onnx", feeds)
    )
