"""Blocks of every operator that LiteRT's writer has, and the interpreter to run them in.

A block reads a picture of C x H x W, and returns one of the same size, or else any tensor.
"""

import numpy as np
import onnx_ir as ir
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools.flatbuffer_utils import opcode_to_name, read_model_from_bytearray
from nets import Net, session

from ptqflow.backends.litert.write import write_tflite

C, H, W = 8, 12, 10
KERNELS = {"xnnpack": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}


def unary(kind, **attributes):
    return lambda net, x: net.op(kind, x, **attributes)


def conv(cout=C, **attributes):
    return lambda net, x: net.conv(x, C, cout, **attributes)


def with_ints(kind, *lists, **attributes):
    return lambda net, x: net.op(kind, x, *(net.ints(*numbers) for numbers in lists), **attributes)


def by_constant(kind, *shape, is_first=False):
    def block(net, x):
        constant = net.const(net.rng.uniform(0.5, 2, shape) * net.rng.choice([-1, 1], shape))
        x = net.op("Tanh", x)  # A Conv before the constant would absorb it.
        return net.op(kind, *((constant, x) if is_first else (x, constant)))

    return block


def with_branch(kind, branch=None, **attributes):
    return lambda net, x: net.op(kind, x, (branch or conv())(net, x), **attributes)


def chain(*blocks):
    def block(net, x):
        for step in blocks:
            x = step(net, x)
        return x

    return block


def clip(low, high):
    return lambda net, x: net.op("Clip", x, net.const(low), net.const(high))


def pool(kind, k, stride, pads=(0, 0, 0, 0), **attributes):
    return unary(kind, kernel_shape=[k, k], strides=[stride] * 2, pads=pads, **attributes)


def deconv(k, stride, rank=2, cout=4, **attributes):
    def block(net, x):
        weight = net.normal(C, cout // attributes.get("group", 1), *[k] * rank, spread=0.2)
        bias = net.normal(cout, spread=0.1)
        return net.op("ConvTranspose", x, weight, bias, strides=[stride] * rank, **attributes)

    return block


def resize(mode, coordinates, *size, **attributes):
    attributes |= {"mode": mode, "coordinate_transformation_mode": coordinates}

    def block(net, x):
        leading = net.op("Slice", net.op("Shape", x), net.ints(0), net.ints(2))
        sizes = net.op("Concat", leading, net.ints(*size), axis=0)
        return net.op("Resize", x, "", "", sizes, **attributes)

    return block


def pad(mode, *fill):
    pads = (0, 0, 1, 2, 0, 0, 3, 0)
    return lambda net, x: net.op("Pad", x, net.ints(*pads), *map(net.const, fill), mode=mode)


def erf_gelu(net, x):
    x = net.conv(x, C, C, k=1)
    erf = net.op("Erf", net.op("Div", x, net.const(2**0.5)))
    return net.op("Mul", net.op("Mul", x, net.op("Add", erf, net.const(1))), net.const(0.5))


def swapped_halves(net, x):
    first, second = net.op("Split", x, net.ints(3, C - 3), axis=1, outputs=2)
    return net.op("Concat", net.op("Sigmoid", second), first, axis=1)


def attention(net, x):
    q, k, v = (reshape(2, C // 2, H * W)(net, conv(k=1)(net, x)) for _ in range(3))
    scores = net.op("MatMul", net.op("Transpose", q, perm=[0, 1, 3, 2]), k)
    weights = net.op("Softmax", net.op("Mul", scores, net.const(4)), axis=-1)
    y = net.op("MatMul", v, net.op("Transpose", weights, perm=[0, 1, 3, 2]))
    return reshape(C, H, W)(net, y)


def reshape(*shape):
    return with_ints("Reshape", (-1, *shape))


def gemm(inputs):
    return lambda net, x: net.op("Gemm", x, net.normal(5, inputs), net.normal(5), transB=1)


def expanded_mean(net, x):
    return net.op("Expand", net.op("GlobalAveragePool", x), net.op("Shape", x))


def over_root_of_width(net, x):
    width = net.op("Cast", net.op("Gather", net.op("Shape", x), net.ints(3)), to=1)
    return net.op("Div", x, net.op("Sqrt", net.op("Mul", width, net.const(0.3))))


signal, mean = reshape(C, H * W), unary("GlobalAveragePool")
shuffle = chain(
    reshape(2, C // 2, H, W), unary("Transpose", perm=[0, 2, 1, 3, 4]), reshape(C, H, W)
)
KEEPING_SIZE = {
    "conv": conv(),
    "grouped": conv(group=2),
    "depthwise": conv(k=5, group=C),
    "dilated": conv(dilations=[2, 3], pads=[2, 3, 2, 3]),
    "same lower": conv(k=2, auto_pad="SAME_LOWER"),
    "conv relu": chain(conv(), unary("Relu")),
    "conv relu6": chain(conv(gains=20.0), clip(0, 6)),
    "relu": unary("Relu"),
    "clip": clip(0.1, 0.4),
    "leaky": unary("LeakyRelu", alpha=0.1),
    "prelu": by_constant("PRelu", C, 1, 1),
    "sigmoid": unary("Sigmoid"),
    "tanh": unary("Tanh"),
    "abs": unary("Abs"),
    "square": lambda net, x: net.op("Pow", x, net.const(2)),
    "neg": unary("Neg"),
    "exp": chain(unary("Tanh"), unary("Exp")),
    "hard sigmoid": unary("HardSigmoid", alpha=0.9),
    "hard swish": unary("HardSwish"),
    "other hard swish": with_branch("Mul", unary("HardSigmoid")),
    "silu": with_branch("Mul", unary("Sigmoid")),
    "gelu": unary("Gelu"),
    "tanh gelu": unary("Gelu", approximate="tanh"),
    "erf gelu": erf_gelu,
    "erf gelu, conv": chain(erf_gelu, conv(k=1)),
    "softmax": unary("Softmax", axis=1),
    "log softmax": unary("LogSoftmax", axis=2),
    "batch norm": lambda net, x: net.batch_norm(net.op("Tanh", x), C),
    **{kind: with_branch(kind) for kind in ("Add", "Sub", "Sum", "Mul", "Max", "Min")},
    **{f"{kind} scalar": by_constant(kind) for kind in ("Add", "Mul", "Div")},
    **{f"{kind} channels": by_constant(kind, C, 1, 1) for kind in ("Sub", "Mul", "Div")},
    **{f"{kind} pixels": by_constant(kind, H, W) for kind in ("Add", "Mul", "Div")},
    "constant minus": by_constant("Sub", W, is_first=True),
    "excitation": with_branch("Mul", chain(mean, conv(k=1), unary("HardSigmoid"))),
    "spatial gate": with_branch("Mul", chain(with_ints("ReduceMax", [1]), unary("Sigmoid"))),
    "expand": with_branch("Sub", expanded_mean),
    "shape as data": over_root_of_width,
    "halves": swapped_halves,
    "shuffle": shuffle,
    "conv, shuffle": chain(conv(), shuffle),
    "attention": attention,
    "linear": lambda net, x: net.linear(x, W, W),
    "max pool": pool("MaxPool", 3, 1, [1] * 4),
    "mean pool": pool("AveragePool", 3, 1, [1] * 4),
    "reverse": with_ints("Slice", [-1], [-99], [3], [-1]),
    "to depth and back": chain(
        unary("SpaceToDepth", blocksize=2), unary("DepthToSpace", blocksize=2, mode="CRD")
    ),
}
CHANGING_SIZE = {
    "strided": conv(strides=[2, 2]),
    "long stride": conv(k=7, strides=[4, 4]),
    "max pool long stride": pool("MaxPool", 5, 4, [2, 0, 2, 1]),
    "same upper": conv(strides=[2, 3], auto_pad="SAME_UPPER"),
    "uneven pads": conv(pads=[0, 3, 1, 0]),
    "valid": conv(strides=[4, 4], auto_pad="VALID"),
    "multiplier": conv(3 * C, group=C),
    "1-D": chain(signal, conv(rank=1, strides=[2], dilations=[3])),
    "1-D pool": chain(signal, unary("MaxPool", kernel_shape=[3], strides=[2])),
    "1-D deconv": chain(signal, deconv(4, 2, rank=1, pads=[1, 1])),
    "1-D resize": chain(signal, resize("linear", "half_pixel", 2 * H * W)),
    "deconv": deconv(2, 2),
    "deconv same": deconv(4, 2, pads=[1] * 4),
    "deconv cropped": deconv(3, 2, pads=[1] * 4, output_padding=[1, 1]),
    "deconv short": deconv(2, 3, output_padding=[2, 0]),
    "deconv auto": deconv(3, 2, auto_pad="SAME_LOWER"),
    "deconv depthwise": deconv(4, 2, cout=C, group=C, pads=[1] * 4),
    "deconv grouped": deconv(2, 3, group=2, pads=[0, 2, 1, 0], output_padding=[2, 0]),
    "1-D deconv dilated": chain(signal, deconv(3, 2, rank=1, dilations=[2])),
    "max pool padded": pool("MaxPool", 3, 2, [1] * 4),
    "max pool ceil": pool("MaxPool", 3, 3, ceil_mode=1),
    "mean pool valid": pool("AveragePool", 3, 2),
    "mean pool ceil": pool("AveragePool", 3, 2, ceil_mode=1),
    "mean pool padded": pool("AveragePool", 3, 2, [1] * 4),
    "mean pool counting": pool("AveragePool", 3, 2, [1] * 4, count_include_pad=1),
    "mean pool both": pool("AveragePool", 3, 2, [1] * 4, count_include_pad=1, ceil_mode=1),
    "global mean": chain(mean, unary("Flatten"), gemm(C)),
    "global max": unary("GlobalMaxPool"),
    "flatten": chain(unary("Flatten"), gemm(C * H * W)),
    "mean": with_ints("ReduceMean", [-1], keepdims=0),
    "sum": with_ints("ReduceSum", [1, 2]),
    "min": with_ints("ReduceMin", [2], keepdims=0),
    "gray to colours": chain(with_ints("ReduceMax", [1]), by_constant("Mul", 3, 1, 1)),
    "nearest": resize("nearest", "asymmetric", 2 * H, 2 * W, nearest_mode="floor"),
    "nearest centres": resize("nearest", "half_pixel", 17, 7),
    "nearest corners": resize("nearest", "align_corners", 23, 19),
    "nearest ceil": resize("nearest", "asymmetric", 17, 15, nearest_mode="ceil"),
    "linear centres": resize("linear", "pytorch_half_pixel", 2 * H, 15),
    "linear corners": resize("linear", "align_corners", 23, 19),
    "linear asymmetric": resize("linear", "asymmetric", 2 * H, 4 * W),
    "to space": unary("DepthToSpace", blocksize=2),
    "pixel shuffle": chain(conv(18), unary("Tanh"), unary("DepthToSpace", blocksize=3, mode="CRD")),
    "to depth": unary("SpaceToDepth", blocksize=2),
    "concat": with_branch("Concat", axis=-1),
    "slice": with_ints("Slice", [1, -7], [99, -1], [2, 1], [3, 1]),
    "gather": with_ints("Gather", [3, -1, 0], axis=1),
    "pad": pad("constant"),
    "pad crop": with_ints("Pad", [0, 0, -1, 2, 0, -3, 1, -2]),
    "tile": with_ints("Tile", [1, 2, 1, 3]),
    "tile mean": chain(mean, with_ints("Tile", [1, 2, 3, 1])),
    "pad fill": pad("constant", 3),
    "pad reflect": pad("reflect"),
    "pad edge": pad("edge"),
    "tokens": chain(signal, unary("Transpose", perm=[0, 2, 1]), lambda n, x: n.linear(x, C, 6)),
    "regroup": chain(reshape(6, 16, W), with_ints("Unsqueeze", [2]), with_ints("Squeeze", [2])),
}
BLOCKS = KEEPING_SIZE | CHANGING_SIZE


def picture_net(seed=0, has_stem=True):
    """Return a net, and its first picture of C channels."""
    net = Net((3 if has_stem else C, H, W), opset=20, seed=seed)
    return net, net.conv(net.x, 3, C, name="stem") if has_stem else net.x


def written(module):
    return write_tflite(ir.from_proto(module.mod))


def operators_in(tflite):
    model = read_model_from_bytearray(bytearray(tflite.content))
    return [opcode_to_name(model, op.opcodeIndex) for op in model.subgraphs[0].operators]


def differences(module, feeds, kernels, tflite=None):
    """For each output, by how many steps the interpreter's values differ from the simulation's."""
    tflite, simulation = tflite or written(module), session(module.mod, fuse=False)
    interpreter = Interpreter(
        model_content=tflite.content, experimental_op_resolver_type=KERNELS[kernels]
    )
    runner, names = interpreter.get_signature_runner("serving_default"), module.mod.graph.output
    assert all(tensor["dtype"] != np.float32 for tensor in interpreter.get_tensor_details())
    steps = {output.name: [] for output in names}
    for feed in feeds:
        inputs = {}
        for name, port in runner.get_input_details().items():
            scale, zero_point = port["quantization"]
            values = feed[name].transpose(tflite.input_axes[name]) / np.float32(scale)
            inputs[name] = np.int8((np.rint(values) + zero_point).clip(-128, 127))
        got = runner(**inputs)
        for name, wanted in zip(steps, simulation.run(None, feed), strict=True):
            scale, zero_point = runner.get_output_details()[name]["quantization"]
            assert got[name].shape == wanted.shape, name
            steps[name].append(np.abs(np.rint(wanted / (scale or 1)) + zero_point - got[name]))
    return {name: np.array(arrays) for name, arrays in steps.items()}
