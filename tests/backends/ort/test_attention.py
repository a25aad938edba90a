"""Trimmed and fused attention give the results of the exported graph."""

import numpy as np
import pytest
from attention_nets import ALL, attention_net, with_rewrites
from nets import ALL_STATIC, Net, decibels, kernels, operators, recovered, run, sqnr

import ptqflow

LOWEST = np.finfo(np.float32).min


def rewritten(model, feeds, rewrites=ALL):
    written = with_rewrites(model, rewrites)
    assert sqnr(model, written, feeds) > 100
    return written


@pytest.mark.parametrize("scale", ["scores", "query", "split", None])
@pytest.mark.parametrize("keys", ["direct", "dynamo", "stacked", "joined"])
def test_each_spelling_is_fused(scale, keys):
    counts = operators(rewritten(*attention_net(scale, keys)))
    assert (counts["MultiHeadAttention"], counts["Softmax"], counts["Div"]) == (1, 0, 0)


@pytest.mark.parametrize(("memory", "expands"), [("N", 0), (1, 3), ("M", 3)])
def test_cross_attention_broadcasts_unless_the_batches_are_known_to_match(memory, expands):
    counts = operators(rewritten(*attention_net(memory=memory)))
    assert (counts["MultiHeadAttention"], counts["Expand"]) == (1, expands)


@pytest.mark.parametrize("shape", [(2, 1, 16), (2, 0, 16), (0, 5, 16)])
def test_fused_attention_takes_short_and_empty_inputs(shape):
    written = rewritten(*attention_net())
    assert run(written, [{"x": np.ones(shape, np.float32)}])[0].size == np.prod(shape)


@pytest.mark.parametrize("scale", ["inverse", "columns"])
def test_a_lookalike_is_not_fused(scale):
    assert operators(rewritten(*attention_net(scale)))["Softmax"] == 1


@pytest.mark.parametrize(("mask", "guards"), [("zeros", 0), (LOWEST, 0), (-1e4, 0), (-np.inf, 1)])
def test_the_guard_stays_only_if_a_row_can_be_nan(mask, guards):
    model, feeds = attention_net("split", "dynamo", mask, guard=True)
    written = rewritten(model, feeds, ("trim attention",))
    counts, by_output = operators(written), {n.output[0]: n for n in written.graph.node}
    tested = [by_output[n.input[0]].op_type for n in written.graph.node if n.op_type == "IsNaN"]
    assert tested == ["MatMul"] * guards
    assert counts["Add"] == operators(model)["Add"] - (mask == "zeros")
    assert counts["Reshape"] == operators(model)["Reshape"] - 2
    assert operators(rewritten(model, feeds))["MultiHeadAttention"] == (mask == "zeros")


def test_a_residual_add_stays_apart_from_its_norm():
    model, feeds = attention_net()
    assert kernels(rewritten(model, feeds, ()))["SkipLayerNormalization"] == 1
    assert kernels(rewritten(model, feeds))["SkipLayerNormalization"] == 0


@pytest.mark.parametrize("target", ["x86", "x86-vnni"])
def test_biases_are_fused_where_their_adds_take_much_time(target, tmp_path):
    net = Net(("T", 128))
    hidden = net.op("Relu", net.linear(net.x, 128, 512, name="up"))
    forks = net.linear(hidden, 512, 128, name="down"), net.linear(net.x, 128, 128, bias=False)
    model = net.model(net.op("Add", *forks), hidden)
    feeds = [{"x": net.rng.normal(size=(1, 512, 128)).astype("f")} for _ in range(4)]
    fused, plain = (
        ptqflow.quantize(model, feeds, target=target, effort="fast", operators=ALL_STATIC, mode=m)
        for m in ("auto", "static")
    )
    assert [operators(m.mod)["MatMulIntegerToFloat"] for m in (fused, plain)] == [2, 0]
    counts = kernels(fused.mod)
    assert (counts["MatMulIntegerToFloat"], counts["DequantizeLinear"], counts["Add"]) == (3, 0, 1)
    assert decibels(*(run(m.mod, feeds[:1], exact=True)[0] for m in (plain, fused))) > 55
    assert recovered(fused, model, tmp_path)


def test_only_long_attention_is_fused_and_only_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("ptqflow.quantizer.costs.rewrites.MIN_TIMED_NS", 5_000)

    def is_fused(model, feeds, **options):
        module = ptqflow.quantize(model, feeds, effort="fast", **options)
        return "MultiHeadAttention" in operators(module.mod)

    model, feeds = attention_net("split", "dynamo", "zeros", guard=True, tokens=300)
    assert not is_fused(*attention_net())
    assert not is_fused(model, feeds[:4], mode="static")
    assert not is_fused(model, feeds[:4], target="openvino")

    module = ptqflow.quantize(model, feeds[:8], effort="fast")
    assert kernels(module.mod)["MultiHeadAttention"] == 1
    assert sqnr(model, module.mod, feeds[8:]) > 30
    assert recovered(module, model, tmp_path)
    # The fused kernel has no weights to show, so the block is left as exported.
    pair = module.inspect_tensors(operators=["weights"])["activations"][0]["weights"]
    assert np.allclose(pair["float"], pair["quantized"], atol=0.02)
