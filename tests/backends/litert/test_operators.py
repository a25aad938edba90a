"""The interpreter computes what the Q/DQ model simulates."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
from ai_edge_litert.interpreter import Interpreter
from litert_nets import (
    BLOCKS,
    CHANGING_SIZE,
    KEEPING_SIZE,
    KERNELS,
    C,
    differences,
    picture_net,
)
from nets import decibels, run

import ptqflow
from ptqflow.backends.litert import host
from ptqflow.backends.litert.write import write_tflite
from ptqflow.transforms.normalize import normalize

FAST = {"target": "litert", "effort": "fast", "min_sqnr_db": None}


@functools.cache
def side_by_side():
    """One model with an output for each block. The blocks read the input, so no error piles up."""
    net, x = picture_net(has_stem=False)
    outputs = {name: block(net, x) for name, block in BLOCKS.items()}
    return net.model(*outputs.values()), net.feeds(4), outputs


@pytest.fixture(autouse=True)
def nothing_left_out(monkeypatch):
    """Some blocks look like a detector's decoding. Here they belong in the file."""
    monkeypatch.setattr(host, "host_nodes", lambda *_: {})


def test_each_operator_rounds_as_in_the_simulation():
    model, feeds, outputs = side_by_side()
    module = ptqflow.quantize(model, feeds, **FAST)
    for kernels in KERNELS:
        by_output = differences(module, feeds, kernels)
        steps = {name: by_output[output] for name, output in outputs.items()}
        # Kernels break ties differently, and XNNPACK's QUANTIZE has a multiplier of only 8 bits.
        wrong = {name for name, s in steps.items() if s.mean() > 0.5 or np.quantile(s, 0.99) > 1}
        assert not wrong, kernels
        assert np.median([s.mean() for s in steps.values()]) < 0.005


def test_a_float_file_computes_what_the_float_model_does():
    model, (feed, *_), outputs = side_by_side()
    tflite = write_tflite(normalize(ir.from_proto(model)))
    runner = Interpreter(model_content=tflite.content).get_signature_runner()
    got = runner(x=feed["x"].transpose(tflite.input_axes["x"]))
    pairs = zip(outputs.items(), run(model, [feed]), strict=True)
    assert not {name for (name, y), wanted in pairs if decibels(wanted, got[y].ravel()) < 90}


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_gives_the_simulations_results(seed):
    net, x = picture_net(seed)
    tensors = [x]
    for name in net.rng.choice(list(KEEPING_SIZE), 6):
        y = KEEPING_SIZE[name](net, tensors[-1])
        is_joined = net.rng.random() < 0.3
        tensors.append(net.op("Add", y, str(net.rng.choice(tensors))) if is_joined else y)
    heads = (CHANGING_SIZE[name] for name in net.rng.choice(list(CHANGING_SIZE), 2))
    model = net.model(*(head(net, x) for head, x in zip(heads, tensors[-1::-3], strict=False)))
    feeds = net.feeds(4)
    module = ptqflow.quantize(model, feeds, activation_symmetric=seed % 4 == 3, **FAST)
    for kernels in KERNELS:
        assert max(s.mean() for s in differences(module, feeds, kernels).values()) < 1, kernels


@pytest.mark.parametrize("kernels", KERNELS)
def test_dead_and_faint_tensors_stay_within_the_kernels_multipliers(kernels):
    net, x = picture_net()
    closed = net.op("Conv", x, net.normal(C, C, 1, 1), net.const(np.full(C, -1e3)))
    dead, faint = net.op("Relu", closed), net.conv(x, C, C, gains=np.resize([1e-6, 0], C))
    names = ["conv", "Add", "Mul", "leaky", "hard sigmoid", "hard swish", "batch norm", "sum"]
    outputs = [BLOCKS[name](net, y) for name in names for y in (dead, faint)]
    outputs += [net.op(kind, x, y) for kind in ("Add", "Mul", "Max") for y in (dead, faint)]
    outputs += [net.op("Sub", x, x), net.op("Softmax", dead), net.op("Softmax", closed)]
    feeds = net.feeds(4)
    module = ptqflow.quantize(net.model(*outputs), feeds, **FAST)
    assert not {name for name, s in differences(module, feeds, kernels).items() if s.mean() > 1}


@pytest.mark.parametrize("keepdims", [0, 1])
def test_an_arg_max_gives_the_same_indices(keepdims):
    net, x = picture_net()
    model = net.model(net.op("Squeeze", net.op("ArgMax", x, axis=1, keepdims=keepdims)))
    model.graph.output[0].type.tensor_type.elem_type = ir.DataType.INT64
    feeds = net.feeds(4)
    (wrong,) = differences(ptqflow.quantize(model, feeds, **FAST), feeds, "xnnpack").values()
    assert np.mean(wrong > 0) < 0.005
