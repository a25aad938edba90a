import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import Net, sqnr

import ptqflow
from ptqflow.calibration import tensor_use
from ptqflow.cli import main
from ptqflow.graph.files import load_model
from ptqflow.graph.patterns import activations, find_patterns
from ptqflow.transforms.normalize import normalize

ROOT_2, ROOT_2_OVER_PI = math.sqrt(2), math.sqrt(2 / math.pi)
CONTRIB = "com.microsoft"


def add_formula(net, x, text):
    """Add the nodes of a formula such as Mul(x, Sigmoid(x)), whose numbers become constants."""

    def operator(kind):
        def apply(*inputs, **attributes):
            names = (v if isinstance(v, str) else net.const(v) for v in inputs)
            return net.op(kind, *names, **attributes)

        return apply

    names = {schema.name: operator(schema.name) for schema in onnx.defs.get_all_schemas()}
    names |= {kind: operator(kind) for kind in ("QuickGelu", "FastGelu")}
    names |= {"x": x, "gain": net.rng.uniform(0.5, 2, 8), "mask": np.triu(np.full((8, 8), -1e9), 1)}
    names |= {"seen": net.const(np.tri(8), bool), "net": net}
    names["Mean"] = lambda v: net.op("ReduceMean", v, net.ints(-1))
    names["T"] = lambda v: net.op("Transpose", v, perm=[0, 2, 1])
    return eval(text, globals() | names)


CUBIC = "Tanh(Mul(Add(x, Mul({}, 0.044715)), ROOT_2_OVER_PI))"
FORMS = {
    "SiLU": [
        "Mul(x, Sigmoid(x))",
        "Mul(Sigmoid(x), x)",
        "Mul(x, Sigmoid(Mul(x, gain)))",
        "Div(x, Add(1, Exp(Neg(x))))",
        "QuickGelu(x, alpha=1.0, domain=CONTRIB)",
    ],
    "hard-swish": [
        "HardSwish(x)",
        "Mul(x, HardSigmoid(x))",
        "Div(Mul(x, Clip(Add(x, 3), 0, 6)), 6)",
        "Mul(Div(x, 6), Clip(Add(x, 3), 0, 6))",
    ],
    "GELU": [
        "Gelu(x)",
        "Gelu(x, approximate='tanh')",
        "Gelu(x, domain=CONTRIB)",
        "FastGelu(x, domain=CONTRIB)",
        "QuickGelu(x, domain=CONTRIB)",
        "Mul(x, Sigmoid(Mul(x, 1.702)))",
        "Mul(Mul(x, Add(Erf(Div(x, ROOT_2)), 1)), 0.5)",
        "Mul(Mul(0.5, x), Add(1, Erf(Mul(x, 0.70703))))",
        "Mul(x, Add(Mul(Erf(Div(x, ROOT_2)), 0.5), 0.5))",
        f"Mul(Mul(x, 0.5), Add({CUBIC.format('Pow(x, 3)')}, 1))",
        f"Mul(x, Mul(0.5, Add(1, {CUBIC.format('Mul(x, Mul(x, x))')})))",
        "Mul(Mul(x, 0.5), Add(1, Tanh(Mul(Mul(x, 0.79788), Add(1, Mul(Mul(x, 0.044715), x))))))",
    ],
    "LayerNorm": [
        "LayerNormalization(x, gain)",
        "Div(d := Sub(x, Mean(x)), Sqrt(Add(Mean(Pow(d, 2)), 1e-5)))",
        "Add(Mul(gain, Div(d := Sub(x, Mean(x)), Sqrt(Add(Mean(Mul(d, d)), 1e-5)))), gain)",
        "Div(Sub(x, m := Mean(x)), Sqrt(Add(Mean(Pow(Sub(x, m), 2)), 1e-5)))",
        "Mul(d := Sub(x, Mean(x)), Reciprocal(Sqrt(Add(Mean(Pow(d, 2)), 1e-5))))",
        "Mul(d := Sub(x, Mean(x)), Div(1, Sqrt(Add(Mean(Pow(d, 2)), 1e-5))))",
        "Mul(d := Sub(x, Mean(x)), Pow(Add(Mean(Pow(d, 2)), 1e-5), -0.5))",
    ],
    "attention": [
        "MatMul(Softmax(MatMul(x, T(x))), x)",
        "MatMul(Softmax(Div(MatMul(x, T(x)), 8)), x)",
        "MatMul(Softmax(Add(Mul(MatMul(x, T(x)), 0.125), mask)), x)",
        "MatMul(Softmax(Where(seen, MatMul(Mul(x, 0.125), T(x)), -1e9)), x)",
        "MatMul(Where(IsNaN(p := Softmax(Add(MatMul(Mul(x, .3), Mul(T(x), .3)), mask))), 0, p), x)",
        "MatMul(Softmax(Einsum(x, x, equation='bqi,bki->bqk')), x)",
    ],
}
LOOKALIKES = [
    "Mul(x, Sigmoid(Mean(x)))",
    "Mul(Tanh(x), Sigmoid(x))",
    "Mul(x, Add(Erf(x), 1))",
    "Mul(x, Tanh(x))",
    "Mul(Mul(x, -0.5), Add(Erf(Div(x, ROOT_2)), 1))",
    "Div(x, Sqrt(Add(Mean(Pow(x, 2)), 1e-5)))",
    "Div(d := Sub(x, Mean(x)), Add(Mean(Pow(d, 2)), 1e-5))",
    "net.linear(Softmax(net.linear(x, 8, 8, bias=False)), 8, 8)",
    "Softmax(MatMul(x, T(x)))",
]


def patterns_in(text):
    net = Net((8, 8), opset=20)
    graph = normalize(ir.from_proto(net.model(add_formula(net, net.x, text)))).graph
    return graph, find_patterns(graph)


def between_layers(text, conv=False):
    net = Net((8, 8), opset=20)
    layer = (lambda x: net.conv(x, 8, 8, rank=1)) if conv else (lambda x: net.linear(x, 8, 8))
    return net.model(layer(add_formula(net, layer(net.x), text))), net.feeds(reach=3)


@pytest.mark.parametrize(("name", "text"), [(n, t) for n in FORMS for t in FORMS[n]])
def test_each_form_is_one_pattern_of_all_its_nodes(name, text):
    graph, (match,) = patterns_in(text)
    assert (match.name, match.input, match.output) == (name, graph.inputs[0], graph.outputs[0])
    assert set(match.nodes) == {node for node in graph if node.op_type != "Transpose"}


@pytest.mark.parametrize("text", LOOKALIKES)
def test_a_lookalike_is_not_matched(text):
    assert patterns_in(text)[1] == []


def test_a_gelu_matches_after_its_factor_was_folded_into_a_layer():
    assert [match.name for match in patterns_in("Mul(x, Add(Erf(Div(x, ROOT_2)), 1))")[1]] == [
        "GELU"
    ]


def test_a_long_chain_takes_linear_work(monkeypatch):
    calls, apply = [], activations._apply
    monkeypatch.setattr(activations, "_apply", lambda *a: calls.append(1) or apply(*a))

    def work(length):
        net, y = Net(), "x"
        for _ in range(length):
            y = net.op("Tanh", y)
        calls.clear()
        find_patterns(ir.from_proto(net.model(y)).graph)
        return len(calls)

    assert work(200) < 2.2 * work(100)


@pytest.mark.parametrize("target", ["x86", "tensorrt", "npu"])
@pytest.mark.parametrize("name", ["LayerNorm", "attention"])
def test_norms_and_masked_attention_stay_float_but_for_a_gpus_products(name, target):
    model, feeds = between_layers(FORMS[name][2])
    module = ptqflow.quantize(model, feeds, target=target, effort="fast", mode="static")
    inside = [d for d in module._quantized.plan.assignment.values() if d.reason.startswith(name)]
    assert len(inside) >= 5 and {decision.precision for decision in inside} == (
        {"float", "integer"} if (name, target) == ("attention", "tensorrt") else {"float"}
    )
    assert sqnr(model, module.mod, feeds, fuse=False) > 25


@pytest.mark.parametrize(
    ("form", "precision"), [(5, "integer"), (6, "float")], ids=["QuickGelu", "Erf"]
)
def test_an_npu_quantizes_all_nodes_of_a_gelu_or_none(form, precision):
    nodes = ptqflow.capabilities("npu", between_layers(FORMS["GELU"][form])[0])["nodes"]
    assert {n["precision"] for n in nodes.values() if n["reason"].startswith("GELU")} == {precision}


def test_the_range_before_a_gelu_is_fitted_for_the_gelus_output(monkeypatch):
    model, feeds = between_layers("Gelu(Add(Mul(x, 4), -8))", True)

    def fidelity():
        return sqnr(model, ptqflow.quantize(model, feeds, effort="fast", mode="static").mod, feeds)

    with_pattern = fidelity()
    monkeypatch.setattr(tensor_use, "pattern_reading", lambda _: None)
    assert with_pattern > fidelity() + 0.5


def test_inspect_counts_and_names_the_patterns(tmp_path, capsys):
    model, _ = between_layers("LayerNormalization(HardSwish(HardSwish(x)), gain)")
    onnx.save(model, tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    text = capsys.readouterr().out
    assert "patterns: 2 hard-swish, 1 LayerNorm" in text
    assert "float: 1 LayerNormalization (LayerNorm: " in text


@pytest.mark.parametrize(
    ("scaled", "is_layer_norm"),
    [
        (lambda net, x, root: net.op("Mul", x, net.op("Div", net.const(1), root)), True),
        (lambda net, x, root: net.op("Mul", x, net.op("Div", net.const(3), root)), False),
        (lambda net, x, root: net.op("Mul", x, net.op("Div", root, net.const(1))), False),
        (lambda net, x, root: net.op("Div", root, x), False),
    ],
)
def test_only_a_division_by_the_standard_deviation_is_a_layer_norm(scaled, is_layer_norm):
    net = Net((4, 8))
    centred = net.op("Sub", net.x, net.op("ReduceMean", net.x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Mul", centred, centred), axes=[-1])
    graph = load_model(net.model(scaled(net, centred, net.op("Sqrt", variance)))).graph
    assert any(match.name == "LayerNorm" for match in find_patterns(graph)) == is_layer_norm
