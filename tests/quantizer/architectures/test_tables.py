"""Embedding tables, tied tables and other large constants."""

import numpy as np
import onnx
import pytest
from language_nets import WORDS, TokenNet
from nets import Net, initializers, kernels, operators, recovered, run, size_share, sqnr

import ptqflow
from ptqflow.evaluation.table import footnotes

# A mode for a node is binding, where the general mode lets the solver spare a sensitive layer.
STATIC_LAYERS = [{"match": match, "mode": "static"} for match in ("MatMul", "head")]


def encoder(head=None, width=96):
    net = TokenNet()
    table = net.const(net.rng.normal(0, 1, (WORDS, width)) * net.rng.uniform(0.02, 2, (WORDS, 1)))
    x = net.op("Gather", table, net.x, name="words")
    x = net.op("Add", x, net.linear(net.op("Relu", net.linear(x, width, 32)), 32, width))
    if head:
        gain = np.where(np.arange(width) % 32, 1, 8)
        x = net.op("LayerNormalization", x, net.const(gain), net.normal(width, spread=0.1))
    if head == "transpose":
        x = net.op("MatMul", x, net.op("Transpose", table), name="head")
    elif head == "gemm":
        x = net.op("Gemm", net.op("Flatten", x, axis=2), table, transB=1, name="head")
    elif head == "copy":
        copy = onnx.numpy_helper.to_array(net.constants[0]).T
        x = net.op("Mul", net.op("MatMul", x, net.const(copy), name="head"), net.const(0.3))
    return net, net.model(x)


def large_arrays(model):
    return [a for a in initializers(model).values() if a.nbytes > WORDS * 40]


def test_a_table_is_gathered_as_integers_and_each_row_has_its_scale():
    net, model = encoder()
    module = ptqflow.quantize(model, net.feeds(words=100), include=["words"])
    lookup = next(node for node in module.mod.graph.node if node.name == "words")
    assert initializers(module.mod)[lookup.input[0]].dtype == np.int8
    assert size_share(ptqflow.quantize(model, net.feeds()).mod, model) < 0.3
    # The quietest rows too, and those that calibration never saw.
    every_word = [{"input_ids": np.arange(WORDS)[None]}]
    wanted, got = (run(m, every_word)[0].reshape(WORDS, -1) for m in (model, module.mod))
    assert (np.square(wanted).sum(1) / np.square(wanted - got).sum(1)).min() > 10**3.5


@pytest.mark.parametrize("head", ["transpose", "gemm", "copy"])
@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ({"mode": "static", "operators": STATIC_LAYERS}, ("MatMulIntegerToFloat", "QGemm")),
        ({"mode": "dynamic"}, ("DynamicQuantizeMatMul",)),
        ({"mode": "weights"}, ("MatMulNBits",)),
        ({"mode": "weights", "weight_dtype": "int4"}, ("MatMulNBits",)),
    ],
)
def test_a_tied_table_is_stored_once(head, settings, kernel, tmp_path):
    net, model = encoder(head)
    module = ptqflow.quantize(model, net.feeds(), **settings)
    (codes,) = large_arrays(module.mod)
    assert codes.dtype.itemsize == 1 and sum(kernels(module.mod)[k] for k in kernel) == 3
    assert sqnr(model, module.mod, net.feeds()) > (19 if "weight_dtype" in settings else 27)
    assert recovered(module, model, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 64},
        {"weight_symmetric": False},
        {"block_size": 24},
        {"block_size": 16, "weight_dtype": "uint8"},
    ],
)
@pytest.mark.parametrize("head", [None, "transpose"])
def test_a_table_in_blocks(head, settings):
    net, model = encoder(head)
    own = [{"match": "*", "weight_dtype": "int4"} | settings]
    module = ptqflow.quantize(model, net.feeds(), mode="weights", operators=own, min_sqnr_db=None)
    is_wide = "weight_dtype" in settings
    assert sqnr(model, module.mod, net.feeds()) > (35 if is_wide else 12)
    assert size_share(module.mod, model) < (0.36 if is_wide or head else 0.25) + 0.1 * (
        24 in settings.values()
    )


def test_a_table_that_is_tied_to_a_float_layer_does_not_grow():
    net, model = encoder("transpose")
    module = ptqflow.quantize(model, net.feeds(), exclude=["head"])
    assert len(large_arrays(module.mod)) == 1 and size_share(module.mod, model) < 1
    assert sqnr(model, module.mod, net.feeds()) > 30
    assert [entry["name"] for entry in module.summary["coverage"]["largest_left"]] == ["head"]


def test_a_head_that_differs_from_the_table_in_one_row_is_not_tied():
    net, model = encoder("copy")
    (stored,) = (t for t in model.graph.initializer if list(t.dims) == [96, WORDS])
    changed = onnx.numpy_helper.to_array(stored).copy()
    changed[:, -1] *= -1
    stored.CopyFrom(onnx.numpy_helper.from_array(changed, stored.name))
    assert len(large_arrays(ptqflow.quantize(model, net.feeds()).mod)) == 2


def test_tables_shrink_with_no_data_and_follow_new_values():
    net, model = encoder()
    module = ptqflow.quantize(model, None, mode="dynamic")
    assert size_share(module.mod, model) < 0.3
    values = net.rng.normal(0, 1, (WORDS, 96)).astype(np.float32)
    module.set_tensors({"c0": values})
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(values, "c0"))
    assert sqnr(model, module.mod, net.feeds()) > 30


def test_a_constant_is_rounded_only_where_that_costs_little():
    net = Net((64, 128))
    x = net.op("Add", net.linear(net.x, 128, 128), net.normal(1, 64, 128), name="positions")
    phases = net.const(net.rng.uniform(0, 500, (64, 128)))
    y = net.op("Sin", net.op("Add", net.linear(x, 128, 128), phases, name="phases"))
    model = net.model(y)
    module = ptqflow.quantize(model, net.feeds())
    found = {name: entry["precision"] for name, entry in module.summary["constants"].items()}
    assert found == {"positions": "weights", "phases": "float"}
    assert sqnr(model, module.mod, net.feeds()) > 30


def test_the_table_of_figures_counts_what_is_left():
    net, model = encoder()
    module = ptqflow.quantize(model, net.feeds(), exclude=["Gather"])
    figures = module.evaluate(net.feeds(4), latency_runs=2)
    assert figures["quantized_weight_share"] == pytest.approx(64 / (64 + WORDS), 1e-4)
    assert (
        "Quantized: 9% of the weight bytes and 100% of the multiply-adds. "
        "Largest weights left in float: words (Gather, 0.23 MB)."
    ) in footnotes(figures)


@pytest.mark.parametrize("head", [None, "transpose"])
@pytest.mark.parametrize("settings", [{}, {"format": "qoperator"}, {"target": "openvino"}])
def test_a_static_layer_reads_a_tables_rows_with_their_scale(head, settings):
    net, model = encoder(head)
    module = ptqflow.quantize(model, net.feeds(), mode="static", **settings)
    assert sqnr(model, module.mod, net.feeds(8), fuse=False) > 25
    assert operators(module.mod)["QuantizeLinear"] == 2 + bool(head)


def test_a_table_that_two_lookups_read_is_stored_once():
    net = TokenNet()
    table, backwards = net.normal(WORDS, 96), net.op("Sub", net.ints(WORDS - 1), net.x)
    x = net.op("Add", net.op("Gather", table, net.x), net.op("Gather", table, backwards))
    model = net.model(net.linear(x, 96, 16))
    module = ptqflow.quantize(model, net.feeds())
    assert len(large_arrays(module.mod)) == 1 and sqnr(model, module.mod, net.feeds(8)) > 33


def test_a_table_of_columns_shrinks_too():
    net = TokenNet()
    x = net.op("Gather", net.normal(64, WORDS), net.x, axis=1)
    x = net.op("Transpose", x, perm=[1, 2, 0])
    model = net.model(net.linear(net.op("Relu", net.linear(x, 64, 64)), 64, 64))
    assert size_share(ptqflow.quantize(model, net.feeds()).mod, model) < 0.3
