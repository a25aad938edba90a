"""Small seeded models, and ways to run them that need none of ptqflow's code."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import ptqflow

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "models/fashion.onnx"
FASHION = ROOT / "data/fashion"
# As `operators`, this leaves the solver no layer to take out of the integers.
ALL_STATIC = [{"match": "*", "mode": "static"}]


class Net:
    def __init__(self, shape=(3, 12, 12), opset=17, batch="N", dtype=np.float32, seed=0):
        self.rng, self.opset, self.dtype = np.random.default_rng(seed), opset, dtype
        self.nodes, self.constants, self.inputs, self.domains = [], [], [], ["com.microsoft"]
        self.shape, self.batch, self.nodes_in_bodies = shape, batch, 0
        self.x = self.input("x", (batch, *shape), dtype)

    def input(self, name, shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def const(self, value, dtype=None):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def ints(self, *values):
        return self.const(values, np.int64)

    def normal(self, *shape, spread=1.0):
        return self.const(self.rng.normal(0, spread, shape))

    def op(self, kind, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{kind}{len(self.nodes) + self.nodes_in_bodies}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def conv(self, x, cin, cout, k=3, group=1, gains=1.0, rank=2, name=None, **attributes):
        shape = (cout, cin // group, *[k] * rank)
        weight = self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weight = (weight.T * gains).T
        bias = self.const(self.rng.normal(0, 0.1, cout) * gains)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [k // 2] * 2 * rank)
        return self.op("Conv", x, self.const(weight), bias, group=group, name=name, **attributes)

    def stem(self, channels=8):
        return self.op("Relu", self.conv(self.x, self.shape[0], channels, name="stem"))

    def linear(self, x, cin, cout, bias=True, name=None):
        y = self.op("MatMul", x, self.normal(cin, cout, spread=cin**-0.5), name=name)
        return self.op("Add", y, self.normal(cout, spread=0.1)) if bias else y

    def batch_norm(self, x, channels):
        positive = [self.const(self.rng.uniform(0.5, 2, channels)) for _ in range(2)]
        shifts = [self.normal(channels, spread=0.2) for _ in range(2)]
        return self.op("BatchNormalization", x, positive[0], *shifts, positive[1])

    def body(self, build, inputs=()):
        """A subgraph, whose constants lie in the main graph. `build` gives its outputs."""
        start = len(self.nodes)
        outputs = list(map(helper.make_empty_tensor_value_info, build()))
        nodes, self.nodes[start:] = self.nodes[start:], []
        self.nodes_in_bodies += len(nodes)
        ports = [helper.make_tensor_value_info(*port) for port in inputs]
        return helper.make_graph(nodes, "body", ports, outputs)

    def model(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        ports = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ports, self.constants)
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in self.domains),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return onnx.shape_inference.infer_shapes(model)

    def feeds(self, count=32, reach=1.0):
        shape = (self.batch if isinstance(self.batch, int) else 1, *self.shape)
        return [
            {"x": self.rng.uniform(-reach, reach, shape).astype(self.dtype)} for _ in range(count)
        ]


def residual_net():
    net = Net()
    x = net.stem(16)
    y = net.op("Clip", net.conv(x, 16, 32, 1, name="expand"), net.const(0), net.const(6))
    y = net.op("Relu", net.conv(y, 32, 32, group=32, name="depthwise"))
    y = net.op("Relu", net.op("Add", x, net.conv(y, 32, 16, 1, name="project"), name="join"))
    y = net.conv(net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]), 16, 16, name="last")
    y = net.op("Flatten", net.op("GlobalAveragePool", y))
    return net, net.model(
        net.op("Gemm", y, net.normal(10, 16), net.normal(10), transB=1, name="fc")
    )


def session(model, exact=False, optimized=None, fuse=True):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuse)))
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return ort.InferenceSession(
        str(model) if isinstance(model, Path) else model.SerializeToString(), options
    )


def run(model, feeds, exact=False, fuse=True):
    """Each output, flat, over all the feeds."""
    loaded = session(model, exact, fuse=fuse)
    results = [loaded.run(None, feed) for feed in feeds]
    return [
        np.concatenate([a.reshape(-1) for a in output]) for output in zip(*results, strict=True)
    ]


def decibels(wanted, got):
    wanted = np.asarray(wanted, np.float64)
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(wanted - got).sum(), 1e-30))


def sqnr(original, other, feeds, exact=False, fuse=True):
    """The worst output's."""
    return min(map(decibels, run(original, feeds), run(other, feeds, exact, fuse)))


def kernels(model):
    with tempfile.TemporaryDirectory() as folder:
        session(model, optimized=Path(folder, "optimized.onnx"))
        return operators(onnx.load(Path(folder, "optimized.onnx")))


def operators(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def all_nodes(graph):
    for node in graph.node:
        yield node
        yield from (inner for entry in node.attribute for inner in all_nodes(entry.g))


def size_share(quantized, original):
    return quantized.ByteSize() / original.ByteSize()


def recovered(module, model, folder):
    """Whether its stored plan gives the very same model."""
    module.save_plan(folder)
    return ptqflow.recover(model, folder).mod == module.mod


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def stored_weights(model, layer):
    """The codes, scale and zero point that a static layer reads."""
    makers = {name: node for node in model.graph.node for name in node.output}
    arrays = initializers(model)
    node = next(node for node in model.graph.node if node.name == layer)
    # Scales in float16 pass through a Cast.
    return [arrays[makers[x].input[0] if x in makers else x] for x in makers[node.input[1]].input]


def precisions(module):
    return {name: entry["precision"] for name, entry in module.summary["layers"].items()}
