"""Plans outlive changes to the normalizer and to the rescaling."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from nets import Net, operators, sqnr
from released.frozen import FROZEN, PLANS, assert_same_model, float_model
from released.models import feeds, late_opset, other_tensors

import ptqflow
from ptqflow.calibration.rescaling import choose
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import CURRENT_PASSES, Plan
from ptqflow.graph import edit
from ptqflow.graph.files import load_model
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.quantizer import recovery
from ptqflow.transforms import normalize as passes
from ptqflow.transforms import released
from ptqflow.utils.files import read_arrays


def change_everywhere(monkeypatch, former, new):
    """Replace a function in every module that imported it, as editing its source would."""
    for name, module in list(sys.modules.items()):
        if name.startswith("ptqflow") and vars(module).get(former.__name__) is former:
            monkeypatch.setattr(module, former.__name__, new)


def add_a_pass(monkeypatch):
    """Add a pass that turns each Flatten into a Reshape, and renames all nodes."""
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


@pytest.mark.parametrize("plan", PLANS)
def test_a_released_plan_needs_neither_todays_normalizer_nor_its_rescaling(plan, monkeypatch):
    folder, model = FROZEN / "plans" / plan, float_model(plan)
    add_a_pass(monkeypatch)
    monkeypatch.setattr(choose, "find_groups", lambda _: [])
    module = ptqflow.recover(model, folder)
    assert_same_model(module.mod, onnx.load(folder / "model.onnx"))
    module.set_tensors(other_tensors(model))
    assert_same_model(module.mod, onnx.load(folder / "after_set_tensors.onnx"))


def test_todays_plan_outlives_a_new_pass(monkeypatch, tmp_path):
    net, model = late_opset()
    module = ptqflow.quantize(model, net.feeds(), effort="fast")
    module.save_plan(tmp_path / "plan")
    changed = module.copy()
    changed.set_tensors(other_tensors(model))
    monkeypatch.setitem(released.RELEASED_ORDERS, CURRENT_PASSES, passes.normalize)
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
        change_everywhere(earlier, passes.normalize, released.RELEASED_ORDERS["v1"])
        ptqflow.quantize(model, None, mode="weights").save_plan(tmp_path)
    recovered, today = (
        ptqflow.recover(model, tmp_path),
        ptqflow.quantize(model, None, mode="weights"),
    )
    assert (operators(recovered.mod)["Pad"], operators(today.mod)["Pad"]) == (1, 0)
    assert sqnr(model, recovered.mod, net.feeds(2)) > 35


def test_a_plan_of_version_2_keeps_its_reduce_mean(monkeypatch, tmp_path):
    net, model = late_opset()
    with monkeypatch.context() as earlier:
        change_everywhere(earlier, passes.normalize, released.RELEASED_ORDERS["v2"])
        made = ptqflow.quantize(model, net.feeds(), effort="fast")
        made.save_plan(tmp_path)
    assert ptqflow.recover(model, tmp_path).mod == made.mod
    assert "ReduceMean" in operators(made.mod)


@pytest.mark.parametrize("name", ["cnn", "transformer", "recurrent", "late_opset"])
def test_a_new_plan_names_the_passes_that_rebuild_its_model(name):
    is_frozen = name != "late_opset"
    model = onnx.load(FROZEN / f"{name}.onnx") if is_frozen else late_opset()[1]
    module = ptqflow.quantize(model, feeds(name, 32) if is_frozen else None, mode="weights")
    plan = module._result.plan
    assert plan.passes == CURRENT_PASSES
    assert (
        fingerprint(released.rebuild(load_model(model), plan.passes, plan.rescales)) == plan.model
    )


@pytest.fixture
def saved(tmp_path):
    """The static plan of release 0.1.0, recovered and saved in the current format."""
    ptqflow.recover(float_model("static"), FROZEN / "plans/static").save_plan(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_plan_that_names_its_passes_tries_no_others(saved, monkeypatch):
    tried = []
    monkeypatch.setattr(recovery, "rebuild", lambda *a: tried.append(a[1]) or released.rebuild(*a))
    recovered = ptqflow.recover(float_model("static"), saved)
    assert tried == [Plan.load(saved).passes] == ["v2"]
    assert_same_model(recovered.mod, onnx.load(FROZEN / "plans/static/model.onnx"))


@pytest.mark.parametrize("later", ["format", "passes"])
def test_a_later_releases_plan_asks_for_an_upgrade(later, saved):
    def change(content):
        content.update({"format_version": 4} if later == "format" else {"passes": "v99"})
        content["graphs"]["main"]["model"] = "a fingerprint that no known order gives"

    with pytest.raises(ptqflow.InputError, match=r"\nUpgrade ptqflow"):
        ptqflow.recover(float_model("static"), damaged(saved, "plan.json", change))


@pytest.mark.parametrize(
    "damage",
    [
        lambda plan: plan.pop("arrays_sha256"),
        lambda plan: plan.update(arrays_sha256=None),
        lambda plan: plan.update(graphs=[]),
        lambda plan: plan["graphs"].pop("main"),
        lambda plan: plan["graphs"]["main"].update(bodies={"loop/body": "main"}),
    ],
    ids=["no hash", "a null hash", "a list of graphs", "no main graph", "a cycle"],
)
def test_a_damaged_plan_of_format_3_gives_a_short_error(damage, saved):
    with pytest.raises(ptqflow.InputError, match=r"plan.json cannot be read.*\n.+$"):
        ptqflow.recover(float_model("static"), damaged(saved, "plan.json", damage))


def test_one_changed_scale_in_the_arrays_is_refused(saved):
    arrays = read_arrays(saved / "plan.npz")
    np.savez(saved / "plan.npz", **arrays | {"scale_0": arrays["scale_0"] * 1.01})
    with pytest.raises(ptqflow.InputError, match=r"plan\.npz was changed"):
        ptqflow.recover(float_model("static"), saved)


def test_nested_subgraphs_with_the_same_name_keep_their_plans(tmp_path):
    def nested(label, **subgraphs):
        return Plan("x86", {}, {}, {}, model=label, subgraphs=subgraphs)

    plan = nested("top", a=nested("a", a=nested("aa")), b=nested("b", a=nested("ba")))
    plan.save(tmp_path)
    assert Plan.load(tmp_path) == plan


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
    "an activation less": lambda plan: plan["activations"].pop("x"),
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
    damaged(plan, "plan.json", lambda content: content["nodes"]["stem"].update(cost=1))
    assert_same_model(
        ptqflow.recover(float_model("static"), plan).mod, onnx.load(plan / "model.onnx")
    )
    folder = shutil.copytree(FROZEN / "statistics", tmp_path / "statistics")
    damaged(folder, "statistics.json", lambda content: content["tensors"]["x"].update(cost=1))
    assert Calibration.load(folder).statistics["x"].runs == 24


def test_damaged_statistics_give_a_short_error(tmp_path):
    folder = shutil.copytree(FROZEN / "statistics", tmp_path / "statistics")
    damaged(folder, "statistics.json", lambda content: content["tensors"]["x"].pop("runs"))
    with pytest.raises(
        ptqflow.InputError, match=r"statistics\.json cannot be read: 'runs' is miss"
    ):
        Calibration.load(folder)
