"""If ONNX Runtime runs a float model, a default session also runs its quantized form."""

import numpy as np
import onnx
import pytest
from nets import Net, initializers, kernels, metadata, operators, precisions, run, sqnr
from onnx import helper, numpy_helper

import ptqflow

C = 32
INT4 = {"mode": "weights", "weight_dtype": "int4"}
INT8 = {
    "x86": {"activation_dtype": "int8"},
    "arm64": {"activation_dtype": "int8", "target": "arm64"},
    "qoperator": {"activation_dtype": "int8", "format": "qoperator"},
    "tensorrt": {"target": "tensorrt"},
    "npu": {"target": "npu", "exclude": ["Transpose"]},
}


def between_convs(opset, middle=lambda net, y: y):
    net = Net((C, 6, 6), opset, batch=1)
    model = net.model(net.conv(middle(net, net.stem(C)), C, 8))
    model.ir_version = 10
    return net, model


def quantized(net, model, min_db=25, **options):
    feeds = net.feeds(8)
    module = ptqflow.quantize(model, feeds, **{"mode": "static"} | options)
    assert "float" not in precisions(module).values()
    # Only the default target's weights are safe on a CPU without VNNI.
    assert sqnr(model, module.mod, feeds, exact="target" in options) > min_db
    return module.mod


def mixer(net, y):
    """Integer results that a float Transpose reads, and MatMuls of fixed sizes with a bias."""
    y = net.op("Tanh", net.op("Transpose", net.conv(y, C, C), perm=[0, 2, 3, 1]))
    y = net.linear(net.op("Relu", net.linear(y, C, C)), C, C)
    return net.op("Transpose", y, perm=[0, 3, 1, 2])


@pytest.mark.parametrize("opset", [20, 21, 23, 28])
@pytest.mark.parametrize("form", INT8)
def test_int8_activations(form, opset):
    model = quantized(*between_convs(opset, mixer), **INT8[form])
    if form in ("tensorrt", "npu"):
        assert "Sum" not in operators(model)
    elif form == "x86":
        assert not kernels(model).keys() & {"Conv", "MatMul", "Gemm", "FusedMatMul"}


def test_the_modules_defaults_and_int8_beside_int4():
    net, model = between_convs(21, mixer)
    module, feeds = ptqflow.ONNXModule(model), net.feeds()
    module.calibrate(feeds)
    module.quantize()
    assert sqnr(model, module.mod, feeds) > 20
    int4 = [{"match": "stem"} | INT4]
    quantized(*between_convs(13, mixer), 15, activation_dtype="int8", operators=int4)


def test_a_matmul_of_free_size_needs_no_fusion_barrier():
    net = Net((12, C), 21)
    model = net.model(net.linear(net.x, C, C))
    assert "Sum" not in operators(quantized(net, model, activation_dtype="int8"))


def resize(*, scales=None, sizes=None, roi=None, **attributes):
    def middle(net, y):
        terms = (net.const(t) if t else "" for t in (roi, scales))
        return net.op("Resize", y, *terms, net.ints(*sizes) if sizes else "", **attributes)

    return middle


def pad(axes, **attributes):
    return lambda net, y: net.op("Pad", y, net.ints(1, 2, 0, 1), "", net.ints(*axes), **attributes)


def pool(step):
    return lambda net, y: net.op("AveragePool", y, kernel_shape=[2, 2], dilations=[step, step])


CROPPING = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
LATER_SPELLINGS = {
    "scales": resize(scales=[2, 3], axes=[2, 3]),
    "scales from the end": resize(scales=[2, 1.5], axes=[-1, -2], mode="linear"),
    "sizes": resize(sizes=[9, 12], axes=[3, 2]),
    "computed sizes": lambda net, y: net.op(
        "Resize", y, "", "", net.op("Mul", net.op("Shape", y, start=2), net.ints(2)), axes=[2, 3]
    ),
    "a kept ratio": resize(sizes=[9, 12], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    "a region": resize(sizes=[5, 7], roi=[0.1, 0.2, 0.8, 0.9], axes=[2, 3], **CROPPING),
    "zero padding": pad([3, 2]),
    "edge padding": pad([-2, -1], mode="edge"),
    "a centre crop": lambda net, y: net.op("CenterCropPad", y, net.ints(4, 8), axes=[2, 3]),
    "a pool that states its dilations": pool(1),
    "a dilated pool": pool(2),
}


@pytest.mark.parametrize("format", ["qdq", "qoperator"])
@pytest.mark.parametrize("spelling", LATER_SPELLINGS)
def test_axes_and_dilations(spelling, format):
    quantized(*between_convs(19, LATER_SPELLINGS[spelling]), format=format)


def test_a_resize_with_axes_costs_no_node():
    plain, listed = (
        quantized(*between_convs(19, middle))
        for middle in (resize(scales=[1, 1, 2, 3]), LATER_SPELLINGS["scales"])
    )
    assert operators(listed) == operators(plain)


OF_OPSET_28 = {
    "nothing": lambda net, y: y,
    "a new attribute": lambda net, y: net.op(
        "SpaceToDepth", net.conv(y, C, C // 4), blocksize=2, mode="CRD"
    ),
}


@pytest.mark.parametrize(
    ("options", "min_db"), [({}, 25), ({"mode": "dynamic"}, 35), (INT4, 15)], ids=str
)
@pytest.mark.parametrize("uses", OF_OPSET_28)
def test_an_opset_without_quantize_kernels(uses, options, min_db):
    net, model = between_convs(28, OF_OPSET_28[uses])
    helper.set_model_props(model, {"author": "Ada"})
    result = quantized(net, model, min_db, **options)
    assert (result.opset_import[0].version, metadata(result)["author"]) == (27, "Ada")


def test_what_only_that_opset_has_is_refused():
    net, model = between_convs(28, lambda net, y: net.op("Mod", y, net.const(3)))
    with pytest.raises(ptqflow.InputError, match=r"(?s)from opset 28: .*Mod .*with opset 27\.$"):
        ptqflow.quantize(model, net.feeds(2))


def in_a_branch(net, y, node, *initializers, sparse=()):
    result = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph([node], "branch", [], [result], initializers, None, None, sparse)
    taken = net.op("Less", net.op("ReduceMin", y, keepdims=0), net.const(1))
    return net.op("If", taken, then_branch=branch, else_branch=branch)


def group_norm(net, y):
    return net.op("GroupNormalization", y, net.normal(4), net.normal(4), num_groups=4)


BEYOND_THE_CONVERTER = {
    "group norm": (18, group_norm),
    "group norm in a branch": (
        18,
        lambda net, y: group_norm(net, y) and in_a_branch(net, y, net.nodes.pop()),
    ),
    "an early layer norm": (11, lambda net, y: net.op("LayerNormalization", y, net.normal(6))),
    "the runtime's own": (14, lambda n, y: n.op("SimplifiedLayerNormalization", y, n.normal(6))),
}


@pytest.mark.parametrize(
    ("options", "min_db"), [(INT4, 15), ({"activation_dtype": "int16"}, 25)], ids=str
)
@pytest.mark.parametrize("operator", BEYOND_THE_CONVERTER)
def test_operators_that_the_converter_cannot_raise(operator, options, min_db):
    quantized(*between_convs(*BEYOND_THE_CONVERTER[operator]), min_db, **options)


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, y: net.op("Attention", y, y, y),
        lambda net, y: net.op("Attention", y, y, y, net.normal(6, 6)),
        lambda net, y: net.op("Attention", y, y, y, net.const(np.tri(6), bool)),
        lambda net, y: net.op("RMSNormalization", y, net.normal(6)),
        lambda net, y: net.op("MeanVarianceNormalization", y),
    ],
)
def test_float16_where_the_runtime_takes_fewer_types_than_onnx(middle):
    quantized(*between_convs(23, middle), 45, mode="float", float_dtype="float16")


@pytest.mark.parametrize("options", [{}, INT4], ids=str)
def test_the_standard_domain_by_its_long_name(options):
    net, model = between_convs(17)
    feeds = net.feeds(4)
    wanted = ptqflow.quantize(model, feeds, **options).mod
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert ptqflow.quantize(model, feeds, **options).mod.graph == wanted.graph


def sparse(name, array, coordinates=False):
    places = np.argwhere(array) if coordinates else np.flatnonzero(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(places), array.shape)


@pytest.mark.parametrize("coordinates", [False, True])
def test_sparse_constants_wherever_they_stand(coordinates):
    pruned = np.float32(np.tri(6))

    def middle(net, y):
        mask = net.op("Constant", sparse_value=sparse("mask", pruned, coordinates))
        inner = helper.make_node("Add", [y, "offset"], ["shifted"])
        offset = sparse("offset", pruned.T, coordinates)
        return net.op("Mul", in_a_branch(net, y, inner, sparse=[offset]), mask)

    net, model = between_convs(17, middle)
    weight = initializers(model)["c1"]
    model.graph.sparse_initializer.append(sparse("c1", weight * (weight > 0), coordinates))
    del model.graph.initializer[1]
    feeds = net.feeds(1)
    np.testing.assert_array_equal(run(ptqflow.ONNXModule(model).mod, feeds), run(model, feeds))
    quantized(net, model)


@pytest.mark.parametrize("dims", [[3], [2**20, 2**20]])
def test_a_sparse_tensor_that_cannot_be_dense_is_refused(dims):
    _, model = between_convs(17)
    model.graph.sparse_initializer.append(sparse("odd", np.ones(9, np.float32)))
    model.graph.sparse_initializer[0].dims[:] = dims
    with pytest.raises(ptqflow.InputError, match="is not a graph that can be read"):
        ptqflow.ONNXModule(model)
