"""The bodies of If, Loop and Scan."""

import numpy as np
import onnx
import pytest
from nets import ALL_STATIC, Net, kernels, operators, precisions, recovered, size_share, sqnr
from onnx import TensorProto, helper

import ptqflow
from ptqflow.backends.targets import TARGETS
from ptqflow.cli import main
from ptqflow.core.options import QuantizeOptions
from ptqflow.quantizer import subgraphs

FLOAT, WIDTH = TensorProto.FLOAT, 96
COUNTERS = [("step", TensorProto.INT64, ()), ("goes_on", TensorProto.BOOL, ())]


def two_rates():
    """A branch for each sample rate, as in Silero. Each sees values of its own size."""
    net = Net((8, WIDTH))
    rate = net.input("rate", (), np.int64)

    def branch(name):
        hidden = net.op("Relu", net.linear(net.x, WIDTH, WIDTH, name=f"{name}1"))
        return [net.linear(hidden, WIDTH, WIDTH, name=f"{name}2")]

    subgraphs = {
        "then_branch": net.body(lambda: branch("fast")),
        "else_branch": net.body(lambda: branch("slow")),
    }
    is_fast = net.op("Equal", rate, net.const(16, np.int64))
    return net, net.model(net.op("If", is_fast, name="choice", **subgraphs))


def at(net, rate, count=32):
    return [feed | {"rate": np.array(rate)} for feed in net.feeds(count, reach=rate**3 / 1000)]


def test_each_branch_is_calibrated_on_the_samples_that_take_it(tmp_path):
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16) + at(net, 4), mode="static")
    assert set(precisions(module).values()) == {"integer"}
    assert min(sqnr(model, module.mod, at(net, rate)) for rate in (16, 4)) > 32
    assert size_share(module.mod, model) < 0.33 and recovered(module, model, tmp_path)
    onnx.checker.check_model(module.mod)
    figures = module.evaluate(at(net, 4, 4), latency_runs=2)
    assert (figures["integer_layers"], figures["weighted_layers"]) == (4, 4)


def test_a_branch_that_no_sample_took_gets_weights_only_and_the_summary_says_so():
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16))
    assert [precisions(module)[name] for name in ("slow1", "slow2")] == ["weights"] * 2
    assert "no sample reached it" in module.summary["bodies"]["choice/else_branch"]["note"]
    assert sqnr(model, module.mod, at(net, 4)) > 38 and size_share(module.mod, model) < 0.33
    assert module.summary["coverage"]["weight_bytes"] == 1


@pytest.mark.parametrize(
    ("settings", "floats"),
    [
        ({"exclude": ["fast2"]}, {"fast2"}),
        ({"include": ["slow*"]}, set()),
        ({"operators": [{"match": "fast*", "mode": "float"}]}, {"fast1", "fast2"}),
    ],
)
def test_settings_reach_the_nodes_in_subgraphs(settings, floats):
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16) + at(net, 4), **settings)
    assert {name for name, own in precisions(module).items() if own == "float"} == floats
    left = 1 / 4 if "exclude" in settings else 1 / 2
    assert module.summary["coverage"]["weight_bytes"] == pytest.approx(1 - left, abs=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "dynamic"},
        {"mode": "weights", "weight_dtype": "int4"},
        {"mode": "float", "float_dtype": "float16"},
    ],
)
def test_subgraphs_need_no_data_where_the_mode_needs_none(settings):
    net, model = two_rates()
    quantized = ptqflow.quantize(model, None, **settings).mod
    assert size_share(quantized, model) < (0.55 if "float_dtype" in settings else 0.33)
    assert sqnr(model, quantized, at(net, 16)) > (16 if "weight_dtype" in settings else 32)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_dtype": "int16"},
        {"format": "qoperator"},
        {"target": "openvino"},
        {"target": "tensorrt"},
        {"effort": "best"},
        {"budget_sqnr_db": 30},
        {"budget_mb": 0.05},
    ],
)
def test_subgraphs_in_other_forms(settings):
    net, model = two_rates()
    quantized = ptqflow.quantize(model, at(net, 16) + at(net, 4), **settings).mod
    assert sqnr(model, quantized, at(net, 16), fuse=False) > (18 if "budget_mb" in settings else 30)
    assert size_share(quantized, model) < 0.35


def test_a_budget_counts_as_met_only_if_the_model_meets_it_with_its_subgraphs(monkeypatch):
    net, model = two_rates()
    head = onnx.helper.make_node("MatMul", [model.graph.output[0].name, "outer"], ["z"], "outer")
    model.graph.node.append(head)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(WIDTH, dtype="f"), "outer"))
    model.graph.output[0].name = "z"
    monkeypatch.setattr(
        subgraphs,
        "_measurable_options",
        lambda *_: QuantizeOptions(weight_dtype="int4", mode="weights"),
    )
    summary = ptqflow.quantize(model, at(net, 16), budget_sqnr_db=35, min_sqnr_db=None).summary
    assert summary["tuning"]["trials"][-1]["sqnr_db"] > 35 > summary["check"]["sqnr_db"]
    assert not summary["tuning"]["meets_budget"]


def test_a_pinned_input_folds_its_branch_away(tmp_path, monkeypatch):
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16), pin={"rate": 16})
    assert "If" not in operators(module.mod) and module.input_names == ["x"]
    assert list(precisions(module)) == ["fast1", "fast2"] and size_share(module.mod, model) < 0.17
    assert module.evaluate(net.feeds(4, reach=4), latency_runs=2)["sqnr_db"] > 32
    assert recovered(module, model, tmp_path / "plan")
    with pytest.raises(ptqflow.InputError, match=r"another value for rate than model\.pin"):
        ptqflow.quantize(model, at(net, 4), pin={"rate": 16})

    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in net.feeds()]))
    main(["quantize", "m.onnx", "x.npy", "-o", "out.onnx", "-S", "model.pin={rate: 4}"])
    assert "slow1" in [node.name for node in onnx.load("out.onnx").graph.node]


def test_a_loop_is_calibrated_on_all_its_iterations():
    """Its values grow with each, and so does one of their axes."""
    net = Net((WIDTH,))
    start = net.linear(net.x, WIDTH, WIDTH)

    def step():
        grown = net.op("Add", "rows", net.linear("rows", WIDTH, WIDTH, name="inner"))
        again = net.op("Less", "step", net.const(4, np.int64))
        return [again, net.op("Concat", "rows", grown, axis=0)]

    body = net.body(step, [*COUNTERS, ("rows", FLOAT, None)])
    model = net.model(net.op("Loop", "", net.const(True, bool), start, body=body, name="loop"))
    module = ptqflow.quantize(model, net.feeds(), operators=ALL_STATIC)
    assert precisions(module)["inner"] == "integer" and sqnr(model, module.mod, net.feeds()) > 22
    assert module.summary["bodies"]["loop/body"]["runs"] == 5


def test_a_scan_with_a_branch_inside_and_a_weight_that_the_main_graph_shares(tmp_path):
    net = Net((6, WIDTH), batch=2)
    shared = net.normal(WIDTH, WIDTH, spread=WIDTH**-0.5)
    start = net.op("MatMul", net.op("ReduceMean", net.x, axes=[1], keepdims=0), shared)

    def step():
        mixed = net.op("Add", net.op("MatMul", "state", shared), "row")
        is_high = net.op("Greater", net.op("ReduceSum", "row", keepdims=0), net.const(0))
        high = net.body(lambda: [net.linear(mixed, WIDTH, WIDTH, name="deep")])
        low = net.body(lambda: [net.op("Neg", mixed)])
        after = net.op("Tanh", net.op("If", is_high, then_branch=high, else_branch=low))
        return [after, net.op("Identity", after)]

    body = net.body(step, [("state", FLOAT, (2, WIDTH)), ("row", FLOAT, (2, WIDTH))])
    own = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1]}
    model = net.model(*net.op("Scan", start, net.x, body=body, outputs=2, **own))
    module = ptqflow.quantize(model, net.feeds())
    assert "float" not in precisions(module).values() and "deep" in precisions(module)
    assert size_share(module.mod, model) < 0.36 and sqnr(model, module.mod, net.feeds()) > 28
    assert recovered(module, model, tmp_path)


def test_a_loop_that_fills_a_sequence_gets_weights_only():
    net = Net((WIDTH,))
    empty = net.op("SequenceEmpty")
    body = net.body(
        lambda: [
            net.op("Identity", "goes_on"),
            net.op("SequenceInsert", "rows", net.linear(net.x, WIDTH, WIDTH, name="inner")),
        ],
        COUNTERS,
    )
    body.input.append(helper.make_tensor_sequence_value_info("rows", FLOAT, None))
    rows = net.op("Loop", net.const(3, np.int64), "", empty, body=body)
    model = net.model(net.op("ConcatFromSequence", rows, axis=0))
    module = ptqflow.quantize(model, net.feeds())
    assert "it reads a sequence" in module.summary["layers"]["inner"]["reason"]
    assert sqnr(model, module.mod, net.feeds()) > 38


def test_a_subgraph_follows_new_weights():
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16))
    turned = -onnx.numpy_helper.to_array(model.graph.initializer[2])
    module.set_tensors({"c2": turned})
    model.graph.initializer[2].raw_data = turned.tobytes()
    assert sqnr(model, module.mod, at(net, 16)) > 30 and not kernels(module.mod)["MatMul"] > 2


def test_inspect_describes_the_subgraphs(tmp_path, capsys):
    onnx.save(two_rates()[1], tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    assert "static integer: 4 MatMul" in capsys.readouterr().out


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "litert"])
def test_a_branch_that_few_samples_took_is_planned_like_one_that_none_took(target):
    net, model = two_rates()
    common, settings = at(net, 16), {"target": target, "effort": "fast"}
    untaken = ptqflow.quantize(model, common, **settings)
    # These three are far quieter than what the branch gets later.
    rare = ptqflow.quantize(model, common + at(net, 4, 3), **settings)
    loud = [feed | {"rate": np.array(4)} for feed in common]
    assert rare.mod.graph == untaken.mod.graph and sqnr(model, rare.mod, loud, fuse=False) > 38
    assert "only 3 different sample(s)" in rare.summary["layers"]["slow1"]["reason"]
    assert precisions(rare)["fast1"] != "float"


@pytest.mark.parametrize("target", ["x86", "npu"])
@pytest.mark.parametrize("count", [0, 1, 16])
def test_a_layer_after_a_rare_branch_is_not_held_to_the_common_ones_range(count, target):
    net = Net((8, WIDTH))
    quiet = net.body(lambda: [net.linear(net.x, WIDTH, WIDTH)])
    loud = net.body(lambda: [net.op("MatMul", net.x, net.normal(WIDTH, WIDTH, spread=0.4))])
    chosen = net.op("If", net.input("loud", (), bool), then_branch=loud, else_branch=quiet)
    model = net.model(net.linear(chosen, WIDTH, WIDTH, name="head"))

    def feeds(is_loud, number):
        return [feed | {"loud": np.array(is_loud)} for feed in net.feeds(number)]

    samples = feeds(False, 32) + feeds(True, count)
    module = ptqflow.quantize(model, samples, target=target, mode="static", effort="fast")
    assert (precisions(module)["head"] == "integer") == (count == 16)
    assert min(sqnr(model, module.mod, feeds(own, 8), fuse=False) for own in (False, True)) > 20


@pytest.mark.parametrize(
    ("fast", "slow", "copies", "noted"),
    [(16, 16, 1, 0), (16, 1, 20, 1), (5, 1, 1, 1), (2, 2, 1, 2)],
)
def test_a_branch_needs_16_different_samples_or_most_of_them(fast, slow, copies, noted):
    net, model = two_rates()
    module = ptqflow.quantize(model, at(net, 16, fast) + at(net, 4, slow) * copies, effort="fast")
    assert sum("note" in body for body in module.summary["bodies"].values()) == noted


@pytest.mark.parametrize("operator", ["GreedySearch", "BeamSearch", "Sampling"])
@pytest.mark.parametrize("has_data", [False, True])
def test_a_decoder_inside_a_generation_operator_is_refused_by_that_name(operator, has_data):
    net = Net((WIDTH,))
    decoder = net.body(lambda: [net.linear(net.x, WIDTH, WIDTH)])
    prompt = net.op("Cast", net.linear(net.x, WIDTH, WIDTH), to=TensorProto.INT32)
    model = net.model(net.op(operator, prompt, decoder=decoder, domain="com.microsoft"))
    with pytest.raises(ptqflow.InputError, match=f"inside a {operator} operator"):
        ptqflow.quantize(model, net.feeds(2) if has_data else None, mode="dynamic")
