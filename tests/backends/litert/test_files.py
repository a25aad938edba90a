"""What a .tflite file holds, and what is refused."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
from ai_edge_litert import schema_py_generated as schema
from litert_nets import BLOCKS, C, chain, differences, operators_in, picture_net, written
from nets import Net, precisions

import ptqflow
from ptqflow.backends.litert.write import write_tflite
from ptqflow.data.samples import Batch, Samples
from ptqflow.quantizer.float_runs import FloatRuns

FAST = {"target": "litert", "effort": "fast", "min_sqnr_db": None}
# By the specification, these operators' inputs and output have one scale and zero point.
SHARING = "AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D MAXIMUM PAD RESHAPE RESIZE_BILINEAR SLICE"


@pytest.fixture(scope="module")
def network():
    net, x = picture_net()
    names = "depthwise, hard swish, excitation, halves, grouped, mean pool, Max, conv relu6, "
    names += "prelu, silu, max pool, pixel shuffle"
    blocks = [BLOCKS[name] for name in names.split(", ")]
    y = net.conv(chain(*blocks)(net, x), 2, C, strides=[3, 3], pads=[0, 1, 2, 1])
    y = net.conv(BLOCKS["linear centres"](net, y), C, C, k=2, strides=[2, 2], pads=[0] * 4)
    y = net.op("Gemm", net.op("Flatten", y), net.normal(C * 12 * 7, 5, spread=0.1))
    return ptqflow.quantize(net.model(net.op("Softmax", y), y), net.feeds(4), **FAST)


def test_the_file_follows_the_quantization_specification(network):
    tflite = written(network)
    model = schema.ModelT.InitFromPackedBuf(tflite.content)
    tensors, operators = model.subgraphs[0].tensors, model.subgraphs[0].operators
    assert set(precisions(network).values()) == {"integer"}
    assert set(SHARING.split()) <= set(operators_in(tflite))

    def grid(index):
        return *tensors[index].quantization.scale, *tensors[index].quantization.zeroPoint

    for name, operator in zip(operators_in(tflite), operators, strict=True):
        (y,) = operator.outputs
        inputs = [x for x in operator.inputs if tensors[x].type == schema.TensorType.INT8]
        assert tensors[y].type == schema.TensorType.INT8 and len(grid(y)) == 2
        if name in SHARING.split():
            assert set(map(grid, inputs)) == {grid(y)}
        elif name in ("LOGISTIC", "SOFTMAX"):
            assert grid(y) == (1 / 256, -128)
        elif name.endswith("CONV_2D"):
            x, weights, bias = (tensors[index].quantization for index in operator.inputs)
            assert model.operatorCodes[operator.opcodeIndex].version >= 3
            assert weights.quantizedDimension == (0 if name == "CONV_2D" else 3)
            assert len(weights.scale) == tensors[y].shape[3] and not weights.zeroPoint.any()
            assert model.buffers[tensors[inputs[1]].buffer].data.view(np.int8).min() >= -127
            assert tensors[operator.inputs[2]].type == schema.TensorType.INT32
            assert np.array_equal(bias.scale, x.scale * weights.scale)


def test_nothing_is_transposed_and_a_relu6_is_fused(network):
    assert not {"TRANSPOSE", "GATHER", "RELU6", "MINIMUM"} & {*operators_in(written(network))}


def test_no_pad_precedes_a_long_stride_since_vela_would_crash():
    net, x = picture_net(has_stem=False)
    tflite = write_tflite(ir.from_proto(net.model(BLOCKS["long stride"](net, x))))
    assert operators_in(tflite)[:3] == ["CONCATENATION", "CONCATENATION", "CONV_2D"]


def test_the_file_has_names_and_aligned_buffers_and_is_always_the_same(network):
    content = written(network).content
    assert content == written(network).content and content[4:8] == b"TFL3"
    model = schema.ModelT.InitFromPackedBuf(content)
    (graph,), (signature,) = model.subgraphs, model.signatureDefs
    names = [tensor.name.decode() for tensor in graph.tensors]
    ports = [port.name for port in (*network.mod.graph.input, *network.mod.graph.output)]
    assert len(set(names)) == len(names)
    assert [names[index] for index in (*graph.inputs, *graph.outputs)] == ports
    assert [port.name.decode() for port in (*signature.inputs, *signature.outputs)] == ports
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - start) % 16 for buffer in model.buffers[1:]} == {0}


def test_a_model_that_takes_channels_last_keeps_its_input():
    net = Net((12, 10, 3))
    y = net.conv(net.op("Transpose", net.x, perm=[0, 3, 1, 2]), 3, C)
    model, feeds = net.model(net.op("Transpose", y, perm=[0, 2, 3, 1])), net.feeds(4)
    module = ptqflow.quantize(model, feeds, **FAST)
    assert operators_in(written(module)) == ["CONV_2D"]
    assert max(s.max() for s in differences(module, feeds, "xnnpack").values()) <= 1


def test_a_picture_whose_pixels_are_unshuffled_has_its_channels_last():
    net = Net((3, 12, 10))
    blocks = net.op("Reshape", net.x, net.ints(-1, 3, 6, 2, 5, 2))
    y = net.op("Transpose", blocks, perm=[0, 1, 3, 5, 2, 4])
    model = net.model(net.conv(net.op("Reshape", y, net.ints(-1, 12, 6, 5)), 12, C))
    assert write_tflite(ir.from_proto(model)).input_axes == {"x": (0, 2, 3, 1)}


def test_free_sizes_are_those_of_the_samples():
    net = Net((3, "height", "width"))
    model = net.model(net.stem())
    feeds = [{"x": np.float32(net.rng.normal(size=(2, 3, 6, width)))} for width in (9, 9, 7)]
    quantized = ir.from_proto(ptqflow.quantize(model, feeds, **FAST).mod)
    samples = Samples.write(Batch(feed, ["a", "b"], [None] * 2) for feed in feeds)
    content = write_tflite(quantized, samples.select([0, 1])).content
    (graph,) = schema.ModelT.InitFromPackedBuf(content).subgraphs
    assert graph.tensors[graph.inputs[0]].shape.tolist() == [1, 6, 9, 3]
    with pytest.raises(ptqflow.InputError, match=r"no single one for .*\nSet export.input_shapes"):
        write_tflite(quantized, samples)


@pytest.fixture
def no_calibration(monkeypatch):
    monkeypatch.setattr(FloatRuns, "__init__", lambda *_: pytest.fail("It was calibrated."))


def test_all_missing_operators_are_named_before_calibration(no_calibration):
    net, x = picture_net()
    y = net.op("Div", net.op("Sin", net.op("Sin", x, name="wave")), x, name="ratio")
    y = net.op("MaxPool", y, kernel_shape=[2, 2], dilations=[2, 2], name="sparse")
    y = net.op("Resize", y, "", net.const([1, 1, 2, 2]), mode="cubic", name="smooth")
    with pytest.raises(ptqflow.InputError) as refusal:
        ptqflow.quantize(net.model(net.conv(y, C, C)), net.feeds(4), **FAST)
    cause, cure = str(refusal.value).splitlines()
    parts = "Sin (wave, Sin2)", "Div whose", "MaxPool with dilations", "Resize that is cubic"
    assert all(part in cause for part in (*parts, "(ratio)", "(sparse)")) and "Export" in cure


@pytest.mark.parametrize("kind", ["Identity", "Shape"])
def test_a_constant_output_is_refused_before_calibration(kind, no_calibration):
    net, x = picture_net()
    constant = net.op(kind, x if kind == "Shape" else net.normal(9, 4), name="anchors")
    model = net.model(x, net.op("Cast", constant, to=1) if kind == "Shape" else constant)
    with pytest.raises(ptqflow.InputError, match="cannot write a constant output"):
        ptqflow.quantize(model, net.feeds(4), **FAST)


@pytest.mark.parametrize(
    "settings",
    [
        {"exclude": ["stem"]},
        {"include": ["stem"]},
        {"mode": "weights"},
        {"operators": [{"match": "stem", "mode": "float"}]},
        {"activation_dtype": "int16"},
        {"weight_symmetric": False},
    ],
)
def test_settings_that_break_the_specification_are_refused(settings, no_calibration):
    net, x = picture_net()
    with pytest.raises(ptqflow.InputError, match=r"(?i)target litert cannot"):
        ptqflow.quantize(net.model(x), net.feeds(4), **FAST, **settings)


def test_a_missing_extra_is_named_before_any_work(monkeypatch, no_calibration):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    net, x = picture_net()
    with pytest.raises(ptqflow.InputError, match=r"ai-edge-litert.*\n.*ptqflow\[litert\]"):
        ptqflow.quantize(net.model(x), net.feeds(4), **FAST)


def test_a_node_that_cannot_be_integer_is_refused_and_not_left_float():
    net, x = picture_net()
    model = net.model(net.conv(net.op("Max", x, net.const(-np.inf), name="endless"), C, C))
    with pytest.raises(ptqflow.InputError, match=r"cannot leave nodes in float: endless"):
        ptqflow.quantize(model, net.feeds(4), **FAST)
