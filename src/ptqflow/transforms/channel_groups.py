"""Find the groups of tensors whose channels can be rescaled without changing the model's results.

Equalization and smoothing divide each channel by a positive factor, and multiply the weights that
read the channel by the same factor.

1. The division passes through operators f for which f(x / s) = f(x) / s, such as Relu, a pool, or
   the Mul by which squeeze-and-excitation weighs the channels.
2. The division folds into a layer's weights and bias, a LayerNormalization, or a Mul by a constant.
3. Between two Convs the division also passes through x * gate(x), as in SiLU, at the cost of a Mul
   that restores the gate's undivided input.
4. Any other operator, such as ReLU6, blocks the division. A Conv's input is then not rescaled.
   The input of a MatMul or Gemm is divided by an added Mul.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layer_upstream
from ptqflow.graph.patterns.match import value_consumers

ELEMENTWISE = frozenset({"Relu", "LeakyRelu", "PRelu"})
SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
GATES = ("Sigmoid", "HardSigmoid")
# These end the names of a gate's restored input, and of a Mul's factors. Stored plans need them.
RESTORED, FACTORS = "restored", "factors"


@dataclass
class ChannelGroup:
    # The layers that read the group's tensors. `Layer` objects would go stale here, since rescaling
    # another group may change their weights.
    consumers: list[ir.Node]
    axis: int
    channels: int
    tensors: list[ir.Value] = field(default_factory=list)
    # The layers whose weights and biases absorb the division.
    producers: list[ir.Node] = field(default_factory=list)
    # The (node, input position) of each per-channel constant that absorbs the division.
    constants: list[tuple[ir.Node, int]] = field(default_factory=list)
    # The Sigmoid or HardSigmoid, if the division passes through x * gate(x).
    gate: ir.Node | None = None

    @property
    def folds(self) -> bool:
        """Whether the division folds into existing weights, and so adds no node."""
        return self.gate is None and bool(self.producers or self.constants)

    @property
    def gated(self) -> ir.Value:
        """The tensor x * gate(x)."""
        assert self.gate is not None
        return self.gate.outputs[0].consumers()[0].outputs[0]

    @property
    def excited(self) -> ir.Value | None:
        """The tensor that squeeze-and-excitation weighs on its way to the consumers, if any."""
        weighed = (v for v in self.tensors if "Mul" in map(edit.kind, v.consumers()))
        return next(weighed, None) if self.axis == 1 else None

    @property
    def excitation(self) -> ir.Node | None:
        """The Mul that weighs `excited`, if each channel has a gate, and only layers read it."""
        if (y := self.excited) is None:
            return None
        product = next(node for node in y.consumers() if edit.kind(node) == "Mul")
        shape, readers = edit.other_operand(product, y).shape, {*product.successors()}
        has_channels = shape is not None and shape[1] == self.channels
        return product if has_channels and readers and readers <= {*self.consumers} else None

    def divide_excitation(self, editor: edit.Editor, factors: np.ndarray) -> None:
        """Divide only the result of `excitation`, by a Mul on its gate."""
        product = self.excitation
        assert product is not None and self.excited is not None
        index = int(product.inputs[0] is self.excited)
        shape = (-1, *[1] * (len(Layer.required(self.consumers[0]).shape) - 2))
        _multiply_input(editor, [product], 1 / factors.reshape(shape), "rescaled", index)
        for consumer in product.successors():
            Layer.required(consumer).scale_inputs(editor, factors)

    def divide(self, editor: edit.Editor, factors: np.ndarray) -> None:
        """Divide the group's channels by `factors`, and multiply the consumers' weights."""
        for producer in self.producers:
            Layer.required(producer).scale_outputs(editor, 1 / factors)
        for node, index in self.constants:
            array = np.asarray(edit.constant(node.inputs[index]))
            divided = (array / factors.reshape(array.shape)).astype(np.float32)
            editor.set_constant(node, index, divided, f"{node.name}.rescaled")
        if self.gate is not None:
            conv = Layer.required(self.producers[0])
            shape = conv.output.shape
            # Repeating the factors along the width halves the time of the integer Mul.
            width = shape[-1] if shape is not None and isinstance(shape[-1], int) else 1
            restoring = factors.reshape(1, -1, *[1] * (len(conv.shape) - 2)).repeat(width, -1)
            _multiply_input(editor, [self.gate], restoring, RESTORED)
        elif not self.folds:
            _multiply_input(editor, self.consumers, 1 / factors, "smoothed")
        for consumer in self.consumers:
            Layer.required(consumer).scale_inputs(editor, factors)


def restoring_mul(node: ir.Node) -> ir.Node | None:
    """If `node` is a gate, return the Mul that `ChannelGroup.divide` has put before it."""
    if edit.kind(node) not in GATES or not edit.only_consumer(x := edit.operand(node)):
        return None
    is_restored = edit.kind(x.producer()) == "Mul" and edit.name(x).endswith(f"_{RESTORED}")
    return x.producer() if is_restored else None


def _multiply_input(
    editor: edit.Editor, nodes: list[ir.Node], factors: np.ndarray, suffix: str, index: int = 0
) -> None:
    source = edit.operand(nodes[0], index)
    constant = editor.constant(f"{source.name}_{FACTORS}", factors.astype(np.float32))
    product = editor.append_to(source, "Mul", [constant], f"{source.name}_{suffix}")
    product.type, product.shape = source.type, source.shape
    for node in nodes:
        node.replace_input_with(index, product)


def find_groups(graph: ir.Graph) -> list[ChannelGroup]:
    """Return a group for each layer input that can be rescaled."""
    groups, grouped = [], set()
    # Remember failures, or a long residual stream would be walked again for each of its consumers.
    ruled_out: set[tuple[ir.Value, int]] = set()
    for node in graph:
        layer = Layer.of(node)
        if layer is None or not _can_rescale(layer) or node in grouped:
            continue
        x, channels = layer.input, layer.shape[1] * layer.groups if layer.is_conv else layer.fan_in
        group = ChannelGroup([], layer.channel_axis, channels, [x])
        if (x, group.axis) in ruled_out or not _grow(group, graph):
            ruled_out.update((value, group.axis) for value in group.tensors)
            if layer.is_conv:
                continue
            # The division cannot fold, so the MatMuls and Gemms get a group that needs a Mul.
            sharing = [n for n in x.consumers() if _is_consumer_layer(n, x, -1, graph)]
            group = ChannelGroup(sharing, -1, channels, [x])
        groups.append(group)
        grouped.update(group.consumers)
    return groups


def _can_rescale(layer: Layer) -> bool:
    return layer.is_plain and not layer.shares_weight and layer.input.const_value is None


def _is_consumer_layer(node: ir.Node, value: ir.Value, axis: int, graph: ir.Graph) -> bool:
    layer = Layer.of(node)
    if layer is None or node.graph is not graph:
        return False
    return _can_rescale(layer) and layer.input is value and layer.channel_axis == axis


def _grow(group: ChannelGroup, graph: ir.Graph) -> bool:
    """Add the tensors that must share the group's factors. Return False if any cannot be scaled."""
    members = set(group.tensors)
    for value in group.tensors:
        linked = _link_producer(group, value)
        if linked is None or value.is_graph_output():
            return False
        for consumer in value.consumers():
            if _is_consumer_layer(consumer, value, group.axis, graph):
                group.consumers.append(consumer)
            elif consumer.graph is graph and value in _passed_inputs(group, consumer):
                linked.append(consumer.outputs[0])
            elif edit.kind(consumer) not in roles.SHAPE_OPERATORS:
                return False
        group.tensors += [other for other in dict.fromkeys(linked) if other not in members]
        members.update(linked)
    return True


def _link_producer(group: ChannelGroup, value: ir.Value) -> list[ir.Value] | None:
    """Push the division of `value` into its producer, and record in `group` what absorbs it.

    Return the producer's inputs that must be divided too, or None if it blocks the division.
    """
    node = value.producer()
    if node is None:
        return None
    gate = _gate_upstream(value) if group.axis == 1 and not group.producers else None
    if layer := layer_upstream(edit.operand(gate) if gate else value):
        fits = layer.channel_axis == group.axis and layer.channels == group.channels
        if not (fits and _can_rescale(layer)):
            return None
        group.producers.append(layer.node)
        group.gate = group.gate or gate
        return []
    vectors = [i for i, v in enumerate(node.inputs) if _is_channel_vector(group, v)]
    present = [i for i, v in enumerate(node.inputs) if v is not None]
    kind = edit.kind(node)
    if kind == "LayerNormalization" and value is node.outputs[0] and vectors == present[1:]:
        group.constants += [(node, index) for index in vectors]
        return []
    if kind in ("Mul", "Add") and len(vectors) == 1:
        group.constants.append((node, vectors[0]))
        return edit.activations(node) if kind == "Add" else []
    return _passed_inputs(group, node) or None


def _gate_upstream(value: ir.Value) -> ir.Node | None:
    """Return the gate if `value` is x * gate(x), and nothing else reads the values of x."""
    product = value.producer()
    if product is None or edit.kind(product) != "Mul":
        return None
    for x in edit.activations(product):
        others = [node for node in value_consumers(x) if node is not product]
        gate = others[0] if len(others) == 1 and not x.is_graph_output() else None
        if gate and edit.kind(gate) in GATES and edit.only_consumer(gate.outputs[0]) is product:
            return gate
    return None


def _is_channel_vector(group: ChannelGroup, value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    if tensor is None or group.axis != -1:
        return False
    return tensor.size == group.channels and tensor.shape.numpy()[-1:] == (group.channels,)


def _passed_inputs(group: ChannelGroup, node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose division passes through this node to its output."""
    kind = edit.kind(node)
    if len(node.outputs) != 1:
        return []
    is_pooling = kind in SPATIAL and group.axis == 1
    if kind in ELEMENTWISE or roles.clamp_bounds(node) == (0, math.inf) or is_pooling:
        return [edit.operand(node)]
    sources = edit.activations(node)
    ranks = {None if value.shape is None else len(value.shape) for value in sources}
    aligned = group.axis == -1 or (len(ranks) == 1 and None not in ranks)
    if kind == "Mul" and group.axis == 1 and aligned and len(sources) == 2:
        weighed = [value for value in sources if edit.kind(value.producer()) not in GATES]
        return weighed if len(weighed) == 1 else []
    if kind == "Add":
        with_vector = any(_is_channel_vector(group, value) for value in node.inputs)
        return sources if with_vector or (len(sources) == 2 and aligned) else []
    return []
