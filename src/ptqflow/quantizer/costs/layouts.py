"""Predict the memory layouts in which ONNX Runtime's optimizer keeps feature maps.

A model's own layout is channels-first (NCHW). The fast float kernels work on blocks of 8 or 16
channels (NCHWc), and the integer kernels on channels-last (NHWC). Each change is a kernel.
"""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.patterns.match import value_consumers

# The fast Conv kernels read their input channels in fours.
CHANNEL_STEP = 4
POOLS = frozenset({"MaxPool", "AveragePool"})
# These run in blocks if their inputs are in blocks already.
FOLLOWING = {*"Add Mul Relu Sigmoid Tanh HardSigmoid Gelu Resize Concat GlobalAveragePool".split()}
# A float Conv applies these to its own output.
CONV_ACTIVATIONS = frozenset("Relu Clip LeakyRelu Sigmoid Tanh HardSigmoid".split())
# After these, axis 1 is no longer a Conv's channels.
REARRANGING = {*WEIGHTED, *"Reshape Flatten Squeeze Unsqueeze Transpose".split()}


class Layouts:
    def __init__(self, graph: ir.Graph, block: int) -> None:
        self._block = block
        # The channels of each tensor that comes from a Conv. Integer nodes keep those in NHWC.
        self.channels: dict[ir.Value, int] = {}
        # The nodes that write blocks if they and their inputs are float.
        self.blocked: set[ir.Node] = set()
        # A Conv, a pool or a join decides the layout of the tensors that it writes, and of those
        # that only follow from them, as through an activation. Each such node maps to its tensors.
        self.written: dict[ir.Node, list[ir.Value]] = {}
        origins: dict[ir.Value, ir.Node] = {}
        for node in graph:
            known = [self.channels[v] for v in edit.activations(node) if v in self.channels]
            if (layer := Layer.of(node)) and layer.channel_axis == 1:
                self.channels[layer.output] = layer.channels
            elif known and edit.kind(node) not in (*REARRANGING, *roles.SHAPE_OPERATORS):
                self.channels |= {v: length(v, 1) or max(known) for v in node.outputs}
            if block > 1 and self._runs_in_blocks(node):
                self.blocked.add(node)
                sources = {origins.get(value, node) for value in roles.data_inputs(node)}
                follows = len(sources) == 1 and node.op_type not in ("Conv", *POOLS)
                origins[node.outputs[0]] = origin = sources.pop() if follows else node
                self.written.setdefault(origin, []).append(node.outputs[0])

    def reads_blocks(self, node: ir.Node) -> bool:
        """A Conv with less than a block of input channels reads them in the model's own layout."""
        layer = Layer.of(node)
        is_thin = layer is not None and layer.groups == 1 and layer.shape[1] < self._block
        return node in self.blocked and not is_thin

    def reordered_by(self, node: ir.Node) -> list[ir.Value]:
        """List the tensors that are reordered if the node is float, whatever its neighbours are."""
        if node not in self.written:
            return []
        inputs = roles.data_inputs(node) if self.reads_blocks(node) else []
        plain = [value for value in inputs if value.producer() not in self.blocked]
        return plain + [value for value in self.written[node] if not self.stays_in_blocks(value)]

    def stays_in_blocks(self, value: ir.Value) -> bool:
        return not value.is_graph_output() and all(map(self.reads_blocks, value_consumers(value)))

    def is_feature_map(self, value: ir.Value) -> bool:
        """Whether the tensor is transposed where it passes between integer and float nodes."""
        is_read = any(edit.kind(node) == "Conv" for node in value.consumers())
        return (is_read or value in self.channels) and length(value, 1) != 1

    def _runs_in_blocks(self, node: ir.Node) -> bool:
        kind, sources, block = edit.kind(node), roles.data_operands(node), self._block
        if layer := Layer.of(node):
            if not layer.is_conv or len(layer.shape) != 4:
                return False
            if layer.groups == 1:
                return layer.shape[1] < block or layer.shape[1] % CHANNEL_STEP == 0
            if layer.is_depthwise:
                return layer.channels % CHANNEL_STEP == 0
            return layer.shape[1] % block == layer.channels // layer.groups % block == 0
        if kind in (*POOLS, "Concat") and any(self.channels.get(v, 1) % block for v in sources):
            return False
        if kind in POOLS:
            return len(edit.attribute(node, "kernel_shape", ())) == 2
        if kind == "Mul" and len({length(value, -1) == 1 for value in sources}) > 1:
            return False  # A gate for each channel, as in squeeze-and-excitation.
        follows = kind in FOLLOWING or is_conv_activation(node)
        return follows and all(value.producer() in self.blocked for value in sources)


def is_conv_activation(node: ir.Node) -> bool:
    """Whether the node is an activation function, and the only consumer of a Conv."""
    source = edit.operand(node) if edit.kind(node) in CONV_ACTIVATIONS else None
    return bool(source and edit.only_consumer(source) and edit.kind(source.producer()) == "Conv")


def length(value: ir.Value, axis: int) -> int | None:
    shape = value.shape
    size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None
