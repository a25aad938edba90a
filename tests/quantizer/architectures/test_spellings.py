"""Layers that are not written as Conv, Gemm or MatMul, and what surrounds sklearn's."""

import numpy as np
import onnx
import pytest
from language_nets import WORDS, TokenNet
from nets import Net, kernels, operators, precisions, recovered, session, size_share, sqnr
from onnx import TensorProto, helper

import ptqflow
from ptqflow.graph.files import load_model, to_proto
from ptqflow.transforms.normalize import normalize

CONTRIB = {"domain": "com.microsoft"}


def normalized(model, feeds):
    plain = to_proto(normalize(load_model(model)))
    assert sqnr(model, plain, feeds) > 100
    return operators(plain)


@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        ("abcd,de->abce", (6, 7)),
        ("abcd,cde->abe", (5, 6, 7)),
        ("abcd,def->abcef", (6, 2, 3)),
        ("abcd, ebd -> eac", (7, 4, 6)),
        ("...d,ed->...e", (7, 6)),
        ("...cd,dcef->...fe", (6, 5, 2, 3)),
        ("abcd,be", (4, 7)),
    ],
)
@pytest.mark.parametrize("constant_first", [False, True])
def test_an_einsum_with_a_constant_is_a_matmul(equation, shape, constant_first):
    net = Net((4, 5, 6))
    operands, (terms, arrow, result) = [net.x, net.normal(*shape)], equation.partition("->")
    if constant_first:
        operands, terms = operands[::-1], ",".join(terms.split(",")[::-1])
    model = net.model(net.op("Einsum", *operands, equation=terms + arrow + result))
    assert normalized(model, net.feeds(2))["MatMul"] == 1


def test_an_einsum_keeps_its_name_its_bias_and_its_operator_for_settings():
    net = Net((5, 32))
    y = net.op("Einsum", net.x, net.normal(32, 4, 8), equation="abc,cde->abde", name="query")
    y = net.op(
        "Einsum",
        net.op("Add", y, net.normal(4, 8)),
        net.normal(4, 8, 200),
        equation="abde,def->abdf",
    )
    model = net.model(net.linear(y, 200, 8, name="last"))
    module = ptqflow.quantize(model, net.feeds())
    # The second has a matrix for each head, which no kernel takes.
    assert list(precisions(module).values())[1] == "weights" and "query" in precisions(module)
    assert sqnr(model, module.mod, net.feeds()) > 30
    found = precisions(ptqflow.quantize(model, net.feeds(), exclude=["Einsum"]))
    assert [name for name, precision in found.items() if precision != "float"] == ["last"]


@pytest.mark.parametrize(
    ("activation", "terms"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.2, 0.5]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_convs_become_integer_kernels(activation, terms):
    net, own = Net((16, 8, 8)), {"activation_params": terms} if terms else {}
    x = net.x
    for addend in ([], [net.x]):
        weights = net.normal(16, 16, 3, 3, spread=0.08), net.normal(16, spread=0.1), *addend
        x = net.op("FusedConv", x, *weights, pads=[1] * 4, activation=activation, **own, **CONTRIB)
    model = net.model(x)
    assert normalized(model, net.feeds(2))["Conv"] == 2
    quantized = ptqflow.quantize(model, net.feeds()).mod
    assert kernels(quantized)["QLinearConv"] == 2 and sqnr(model, quantized, net.feeds()) > 28


def test_fused_gemms_and_matmuls():
    net = Net((12,), batch=12)
    own = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1, "alpha": 0.5}
    x = net.op("FusedGemm", net.x, net.normal(12, 12), net.normal(12), **own, **CONTRIB)
    x = net.op("FusedMatMul", x, net.normal(7, 12), alpha=0.25, transB=1, **CONTRIB)
    y = net.op("FusedMatMul", net.x, net.normal(12, 3), transA=1, **CONTRIB)
    found = normalized(net.model(x, y), net.feeds(2))
    assert (found["Gemm"], found["MatMul"]) == (1, 2)


@pytest.mark.parametrize("form", ["lengths", "flags", "causal", "widths", "bias", "past"])
def test_attention_gives_up_its_weights_and_keeps_a_fused_kernel(form):
    net, own, extra = Net((6, 32), batch=2), {"num_heads": 4}, {}
    inputs = [net.x, net.normal(32, 96, spread=0.2), net.normal(96, spread=0.1)]
    if form in ("lengths", "flags"):
        extra["mask"] = np.int32([4, 6] if form == "lengths" else np.arange(6) < [[4], [6]])
        inputs.append(net.input("mask", extra["mask"].shape, np.int32))
    elif form == "bias":
        inputs += ["", "", net.normal(1, 4, 6, 6)]
    elif form == "past":
        extra["past"] = net.rng.normal(0, 1, (2, 2, 4, 3, 8)).astype(np.float32)
        inputs += ["", net.input("past", extra["past"].shape)]
    own |= {"unidirectional": 1} if form in ("causal", "past") else {}
    own |= {"qkv_hidden_sizes": [24, 24, 48], "scale": 0.5} if form == "widths" else {}
    results = net.op("Attention", *inputs, outputs=2 if form == "past" else 1, **own, **CONTRIB)
    model = net.model(*(results if form == "past" else [results]))
    found = normalized(model, [feed | extra for feed in net.feeds(2)])
    assert (found["MatMul"], found["MultiHeadAttention"]) == (1, 1)


@pytest.mark.parametrize("mask", [[6, 5, 0, 1], [[1], [1]]])
def test_a_fused_form_that_is_not_known_shrinks_and_is_counted(mask):
    net = Net((6, 64), batch=2)
    ends = net.const(mask, np.int32)
    weights = net.normal(64, 192, spread=0.1), net.normal(192)
    y = net.op("Attention", net.x, *weights, ends, num_heads=4, **CONTRIB)
    model = net.model(net.linear(y, 64, 64))
    module = ptqflow.quantize(model, net.feeds())
    figures = module.evaluate(net.feeds(4), latency_runs=2)
    assert (figures["integer_layers"], figures["weighted_layers"]) == (1, 2)
    assert figures["integer_multiply_add_share"] < 0.5 and size_share(module.mod, model) < 0.35


def test_embed_layer_normalization_gives_up_its_tables():
    net = TokenNet()
    ids, mask = (
        net.op("Cast", x, to=TensorProto.INT32)
        for x in (net.x, net.op("Less", net.x, net.ints(WORDS)))
    )
    segments = net.op("Mod", ids, net.const(2, np.int32))
    tables = net.normal(WORDS, 64), net.normal(128, 64), net.normal(2, 64)
    inputs = ids, segments, *tables, net.normal(64), net.normal(64), mask
    x, lengths, total = net.op("EmbedLayerNormalization", *inputs, outputs=3, **CONTRIB)
    weights = net.normal(64, 192, spread=0.1), net.normal(192)
    model = net.model(net.op("Attention", x, *weights, lengths, num_heads=4, **CONTRIB), total)
    assert normalized(model, net.feeds(2))["Gather"] == 3
    quantized = ptqflow.quantize(model, net.feeds()).mod
    assert size_share(quantized, model) < 0.32 and sqnr(model, quantized, net.feeds()) > 28


@pytest.mark.parametrize(
    "labels", [{"classlabels_strings": ["z", "a", "m"]}, {"classlabels_int64s": [7, 2, 5]}]
)
def test_zip_map_and_text_inputs_pass_through(labels, tmp_path):
    net, ml = Net((30,)), {"domain": "ai.onnx.ml"}
    colour = net.input("colour", ("N", 1), object)
    flags = net.op("Flatten", net.op("OneHotEncoder", colour, cats_strings=["red", "green"], **ml))
    hidden = net.op("Relu", net.linear(net.op("Concat", net.x, flags, axis=1), 32, 256))
    scores = net.op("Softmax", net.linear(hidden, 256, 3))
    net.domains.append("ai.onnx.ml")
    model = net.model(scores)
    model.graph.node.append(helper.make_node("ZipMap", [scores], ["chances"], **labels, **ml))
    key = TensorProto.STRING if "classlabels_strings" in labels else TensorProto.INT64
    entry = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model.graph.output[0].CopyFrom(
        helper.make_value_info("chances", helper.make_sequence_type_proto(entry))
    )
    feeds = [
        f | {"colour": np.array([[("red", "green")[n % 2]]], object)}
        for n, f in enumerate(net.feeds())
    ]

    module = ptqflow.quantize(model, feeds)
    module.export(tmp_path / "out.onnx")
    exported = onnx.load(tmp_path / "out.onnx")
    assert exported.graph.output == model.graph.output and exported.graph.input == model.graph.input
    ((wanted,),), ((got,),) = (session(m).run(None, feeds[1]) for m in (model, exported))
    assert got == pytest.approx(wanted, abs=0.01) and set(precisions(module).values()) != {"float"}
    assert module.evaluate(feeds, latency_runs=2)["sqnr_db"] > 30
    assert recovered(module, model, tmp_path / "plan")


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(
    ("domain", "cause"),
    [("com.acme", "uses the operator com.acme:Gate, which"), ("", "load the model: .*Gate")],
)
def test_an_operator_that_onnx_runtime_lacks_is_named_as_the_cause(domain, cause, has_data):
    net = Net((64,))
    net.domains.append("com.acme")
    model = net.model(net.linear(net.op("Gate", net.linear(net.x, 64, 64), domain=domain), 64, 8))
    with pytest.raises(ptqflow.InputError, match=cause) as refusal:
        ptqflow.quantize(model, net.feeds(2) if has_data else None, mode="weights")
    assert "fault" not in str(refusal.value)
