"""Plans outlive changes to the normalizer and to the rescaling."""

import ast
import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from nets import ROOT, Net, operators, sqnr
from released.frozen import FROZEN, PLANS, assert_same_model, float_model
from released.models import feeds, other_tensors

import ptqflow
from ptqflow.calibration.rescaling import choose
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import Plan
from ptqflow.graph import edit
from ptqflow.graph.files import load_model
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.graph.layer import Layer
from ptqflow.quantizer import recovery
from ptqflow.transforms import normalize as passes


def change_everywhere(monkeypatch, former, new):
    """As an edit of that function would, also for the modules that imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("ptqflow") and vars(module).get(former.__name__) is former:
            monkeypatch.setattr(module, former.__name__, new)


def add_a_pass(monkeypatch):
    """It makes a Reshape of each Flatten, and gives every node another name."""
    former = passes.normalize

    def normalize(original):
        model = former(original)
        editor = edit.Editor(model)
        for node in list(model.graph):
            if node.op_type == "Flatten":
                inputs = [node.inputs[0], editor.constant("rows", np.int64([0, -1]))]
                editor.bypass(node, editor.apply(node, "Reshape", inputs, "flat"))
        for node in model.graph:
            node.name = f"later/{node.name}"
        return model

    change_everywhere(monkeypatch, former, normalize)
    return normalize


def later_spellings():
    """A model that needs each pass of versions 2 and 3."""
    net = Net((8, 6, 6), opset=28)
    y = net.op("Resize", net.stem(), "", net.const([2, 2]), axes=[2, 3])
    y = net.conv(net.op("Pad", y, net.ints(1, 1), "", net.ints(-1)), 8, 8)
    y = net.op("Resize", y, "", "", net.ints(8, 8), axes=[2, 3])
    y = net.op("SpaceToDepth", y, blocksize=2, mode="CRD")
    y = net.op("CenterCropPad", y, net.ints(3), axes=[2])
    return net, net.model(net.op("ReduceMean", net.conv(y, 32, 8), net.ints(2, 3), keepdims=0))


@pytest.mark.parametrize("plan", PLANS)
def test_a_released_plan_needs_neither_todays_normalizer_nor_its_rescaling(plan, monkeypatch):
    folder, model = FROZEN / "plans" / plan, float_model(plan)
    add_a_pass(monkeypatch)
    monkeypatch.setattr(choose, "find_groups", lambda _: [])
    module = ptqflow.recover(model, folder)
    assert_same_model(module.mod, onnx.load(folder / "model.onnx"))
    module.set_tensors(other_tensors(model))
    assert_same_model(module.mod, onnx.load(folder / "after_set_tensors.onnx"))


@pytest.mark.parametrize("plan", PLANS)
def test_version_1_needs_no_word_from_todays_layers(plan, monkeypatch):
    stored, model = Plan.load(FROZEN / "plans" / plan), load_model(float_model(plan))
    monkeypatch.setattr(Layer, "of", None)
    model = recovery.VERSIONS[1].normalize(model)
    recovery.VERSIONS[1].replay(model, stored.rescales)
    assert fingerprint(model) == stored.model


def test_todays_plan_outlives_a_new_pass(monkeypatch, tmp_path):
    net, model = later_spellings()
    module = ptqflow.quantize(model, net.feeds(), effort="fast")
    module.save_plan(tmp_path / "plan")
    changed = module.copy()
    changed.set_tensors(other_tensors(model))
    add_a_pass(monkeypatch)
    recovered = ptqflow.recover(model, tmp_path / "plan")
    assert recovered.mod == module.mod
    recovered.set_tensors(other_tensors(model))
    assert recovered.mod == changed.mod != module.mod
    recovered.quantize(quant_type="dynamic")
    assert "Flatten" not in operators(recovered.mod)


def test_a_plan_made_with_a_new_pass_is_recovered_too(monkeypatch, tmp_path):
    add_a_pass(monkeypatch)
    module = ptqflow.quantize(float_model("static"), feeds("cnn", 16), effort="fast")
    module.save_plan(tmp_path)
    assert "Flatten" not in operators(module.mod)
    assert ptqflow.recover(float_model("static"), tmp_path).mod == module.mod


def test_a_plan_of_version_1_for_a_model_that_version_2_rewrites(monkeypatch, tmp_path):
    net = Net((8, 6, 6), opset=18)
    model = net.model(net.conv(net.op("Pad", net.stem(), net.ints(1, 1), "", net.ints(3)), 8, 8))
    with monkeypatch.context() as earlier:
        change_everywhere(earlier, passes.normalize, recovery.VERSIONS[1].normalize)
        ptqflow.quantize(model, None, mode="weights").save_plan(tmp_path)
    recovered, today = (
        ptqflow.recover(model, tmp_path),
        ptqflow.quantize(model, None, mode="weights"),
    )
    assert (operators(recovered.mod)["Pad"], operators(today.mod)["Pad"]) == (1, 0)
    assert sqnr(model, recovered.mod, net.feeds(2)) > 35


def test_a_plan_of_version_2_keeps_its_reduce_mean(monkeypatch, tmp_path):
    net, model = later_spellings()
    with monkeypatch.context() as earlier:
        change_everywhere(earlier, passes.normalize, recovery.VERSIONS[2].normalize)
        made = ptqflow.quantize(model, net.feeds(), effort="fast")
        made.save_plan(tmp_path)
    assert ptqflow.recover(model, tmp_path).mod == made.mod
    assert "ReduceMean" in operators(made.mod)


@pytest.mark.parametrize("name", ["cnn", "transformer", "recurrent", "later"])
def test_todays_rewrites_are_the_newest_version(name):
    """If this fails, plans would be written that the next change breaks: add a version."""
    newest = recovery.VERSIONS[max(recovery.VERSIONS)]
    model = later_spellings()[1] if name == "later" else onnx.load(FROZEN / f"{name}.onnx")
    module = ptqflow.quantize(model, None if name == "later" else feeds(name, 32), mode="weights")
    plan, rewritten = module._result.plan, newest.normalize(load_model(model))
    newest.replay(rewritten, plan.rescales)
    assert fingerprint(rewritten) == plan.model


@pytest.mark.parametrize(
    ("version", "start"),
    [(2, "f11324443c01a90a444996aae901691c"), (3, "b96cab062ed44596ebc73ef3130e51bf")],
)
def test_a_version_gives_what_it_gave(version, start):
    _, model = later_spellings()
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 4 or list(tensor.dims) == [8]:  # No generator's stream has a say.
            ones = np.ones(tensor.dims, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(ones, tensor.name))
    normalized = recovery.VERSIONS[version].normalize(load_model(model))
    assert fingerprint(normalized).startswith(start)


def test_versions_import_nothing_that_decides_todays_rewrites():
    package, imported = ROOT / "src/ptqflow", set()
    for file in {*package.glob("transforms/*.py")} - {package / "transforms/normalize.py"}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ptqflow"):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    unversioned = {n for n in imported if "transforms" not in n and "optional_inputs" not in n}
    assert unversioned == {
        "ptqflow.utils.errors.InputError",
        "ptqflow.utils.errors.brief",
        "ptqflow.graph.edit",
        "ptqflow.graph.layer.Layer",
        "ptqflow.graph.roles",
        "ptqflow.runtime.session.Session",
    }


@pytest.mark.parametrize("other", ["transformer", "one weight", "quantized"])
def test_another_models_plan_is_refused(other, monkeypatch):
    add_a_pass(monkeypatch)
    folder, model = FROZEN / "plans/static", float_model("static")
    if other == "one weight":
        weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weight.raw_data = bytes(4) + weight.raw_data[4:]
    else:
        model = folder / "model.onnx" if other == "quantized" else float_model("tokens")
    with pytest.raises(ptqflow.InputError, match="made for another model"):
        ptqflow.recover(model, folder)


DAMAGES = {
    "no version": lambda plan: plan.pop("format_version"),
    "a version in words": lambda plan: plan.update(format_version="one"),
    "no weights": lambda plan: plan.pop("weights"),
    "a list of nodes": lambda plan: plan.update(nodes=[]),
    "an unknown target": lambda plan: plan.update(target="abacus"),
    "an unknown precision": lambda plan: plan["nodes"]["stem"].update(precision="rough"),
    "a node less": lambda plan: plan["nodes"].pop("stem"),
    "a layer less": lambda plan: plan["weights"].pop("stem"),
    "a grid less": lambda plan: plan["activations"].pop("x"),
    "an unknown type": lambda plan: plan["activations"]["x"].update(dtype="float32"),
    "no scale": lambda plan: plan["activations"]["x"].update(scale=None),
    "a huge zero point": lambda plan: plan["activations"]["x"].update(zero_point=999),
    "no factors": lambda plan: plan["rescales"][0].pop("factors"),
}


def damaged(folder, file, damage):
    content = json.loads((folder / file).read_text())
    damage(content)
    (folder / file).write_text(json.dumps(content))
    return folder


@pytest.fixture
def plan(tmp_path):
    return shutil.copytree(FROZEN / "plans/static", tmp_path / "plan")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_plan_gives_a_short_error(damage, plan):
    with pytest.raises(ptqflow.InputError, match=r"(plan.json cannot be read|is damaged).*\n.+$"):
        ptqflow.recover(float_model("static"), damaged(plan, "plan.json", DAMAGES[damage]))


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_arrays_that_are_cut_short(kept, plan):
    (plan / "plan.npz").write_bytes((plan / "plan.npz").read_bytes()[:kept])
    with pytest.raises(ptqflow.InputError, match=r"plan\.npz cannot be read"):
        ptqflow.recover(float_model("static"), plan)


def test_fields_of_a_later_release_are_passed_over(plan, tmp_path):
    damaged(plan, "plan.json", lambda content: content["nodes"]["stem"].update(price=1))
    assert_same_model(
        ptqflow.recover(float_model("static"), plan).mod, onnx.load(plan / "model.onnx")
    )
    folder = shutil.copytree(FROZEN / "statistics", tmp_path / "statistics")
    damaged(folder, "statistics.json", lambda content: content["tensors"]["x"].update(price=1))
    assert Calibration.load(folder).statistics["x"].runs == 24


def test_damaged_statistics_give_a_short_error(tmp_path):
    folder = shutil.copytree(FROZEN / "statistics", tmp_path / "statistics")
    damaged(folder, "statistics.json", lambda content: content["tensors"]["x"].pop("runs"))
    with pytest.raises(
        ptqflow.InputError, match=r"statistics\.json cannot be read: 'runs' is miss"
    ):
        Calibration.load(folder)
