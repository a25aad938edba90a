"""Find the tensors whose channels can be divided by any positive factors, with no other effect.

The division goes into whatever makes the tensors, and the opposite into the layers that read them.

1. It passes through operators f for which f(x / s) = f(x) / s, channel by channel.
2. It is absorbed by a layer's weights and bias, a LayerNormalization, or a Mul by a constant.
3. Anything else that makes or reads one of the tensors rules the whole group out. So does ReLU6.
4. Between two Convs it also passes through x * gate(x), if a Mul gives the gate its x back.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.transforms.layers_v1 import (
    SHAPE_OPERATORS,
    gate_upstream,
    layer_of,
    layer_upstream,
    required_layer,
)

ELEMENTWISE = frozenset({"Relu", "LeakyRelu", "PRelu"})
SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})


@dataclass
class ChannelGroup:
    # Layers are kept as nodes, since rescaling one group changes the weights that the next sees.
    consumers: list[ir.Node]
    axis: int
    channels: int
    tensors: list[ir.Value] = field(default_factory=list)
    producers: list[ir.Node] = field(default_factory=list)
    # Inputs of nodes that hold one constant for each channel, to be divided as they are.
    constants: list[tuple[ir.Node, int]] = field(default_factory=list)
    gate: ir.Node | None = None

    @property
    def folds(self) -> bool:
        """Whether the division costs no node of its own."""
        return self.gate is None and bool(self.producers or self.constants)

    def divide(self, editor: edit.Editor, factors: np.ndarray) -> None:
        for producer in self.producers:
            required_layer(producer).scale_outputs(editor, 1 / factors)
        for node, index in self.constants:
            array = edit.constant(node.inputs[index])
            assert array is not None
            divided = (array / factors.reshape(array.shape)).astype(np.float32)
            editor.set_constant(node, index, divided, f"{node.name}.rescaled")
        if self.gate is not None:
            restoring = _for_a_row(factors, required_layer(self.producers[0]))
            _multiply_input(editor, [self.gate], restoring, "restored")
        elif not self.folds:
            _multiply_input(editor, self.consumers, 1 / factors, "smoothed")
        for consumer in self.consumers:
            required_layer(consumer).scale_inputs(editor, factors)


def _for_a_row(factors: np.ndarray, conv: Layer) -> np.ndarray:
    """The integer Mul takes half the time with a whole row's factors as with one position's."""
    shape = conv.output.shape
    width = shape[-1] if shape is not None and isinstance(shape[-1], int) else 1
    return factors.reshape(1, -1, *[1] * (len(conv.shape) - 2)).repeat(width, -1)


def _multiply_input(
    editor: edit.Editor, nodes: list[ir.Node], factors: np.ndarray, suffix: str
) -> None:
    source = edit.operand(nodes[0])
    constant = editor.constant(f"{source.name}_factors", factors.astype(np.float32))
    product = editor.append_to(source, "Mul", [constant], f"{source.name}_{suffix}")
    product.type, product.shape = source.type, source.shape
    for node in nodes:
        node.replace_input_with(0, product)


def find_groups(graph: ir.Graph) -> list[ChannelGroup]:
    """Every layer input that can be rescaled. Where nothing absorbs it, a MatMul's takes a Mul."""
    groups, seen = [], set()
    # A residual stream that was ruled out is not walked again for each of its consumers.
    ruled_out: set[tuple[ir.Value, int]] = set()
    for node in graph:
        layer = layer_of(node)
        if layer is None or not _can_rescale(layer) or node in seen:
            continue
        channels = layer.shape[1] * layer.groups if layer.is_conv else layer.fan_in
        group = ChannelGroup([], layer.channel_axis, channels, [layer.input])
        if (layer.input, group.axis) in ruled_out or not _grow(group, graph):
            ruled_out.update((value, group.axis) for value in group.tensors)
            if layer.is_conv:
                continue
            sharing = [n for n in layer.input.consumers() if _reads(n, layer.input, -1, graph)]
            group = ChannelGroup(sharing, -1, channels, [layer.input])
        groups.append(group)
        seen.update(group.consumers)
    return groups


def _can_rescale(layer: Layer) -> bool:
    return layer.is_plain and not layer.shares_weight and layer.input.const_value is None


def _reads(node: ir.Node, value: ir.Value, axis: int, graph: ir.Graph) -> bool:
    layer = layer_of(node)
    if layer is None or node.graph is not graph:
        return False
    return _can_rescale(layer) and layer.input is value and layer.channel_axis == axis


def _grow(group: ChannelGroup, graph: ir.Graph) -> bool:
    """Add everything that the first tensor is tied to, and say whether all of it is exact."""
    known = set(group.tensors)
    for value in group.tensors:
        linked = _link_maker(group, value)
        if linked is None or value.is_graph_output():
            return False
        for consumer in value.consumers():
            if _reads(consumer, value, group.axis, graph):
                group.consumers.append(consumer)
            elif consumer.graph is graph and value in _passed_inputs(group, consumer):
                linked.append(consumer.outputs[0])
            elif edit.kind(consumer) not in SHAPE_OPERATORS:
                return False
        group.tensors += [other for other in dict.fromkeys(linked) if other not in known]
        known.update(linked)
    return True


def _link_maker(group: ChannelGroup, value: ir.Value) -> list[ir.Value] | None:
    """Note what absorbs the division of `value`, and return the tensors that it passes on to."""
    node = value.producer()
    if node is None:
        return None
    gate = gate_upstream(value) if group.axis == 1 and value is group.tensors[0] else None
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


def _is_channel_vector(group: ChannelGroup, value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    if tensor is None or group.axis != -1:
        return False
    return tensor.size == group.channels and tensor.shape.numpy()[-1:] == (group.channels,)


def _passed_inputs(group: ChannelGroup, node: ir.Node) -> list[ir.Value]:
    """The inputs whose division comes out of this node unchanged."""
    kind = edit.kind(node)
    if len(node.outputs) != 1:
        return []
    if kind in ELEMENTWISE or roles.clamp_bounds(node) == (0, math.inf):
        return [edit.operand(node)]
    if kind in SPATIAL and group.axis == 1:
        return [edit.operand(node)]
    if kind == "Add":
        sources = edit.activations(node)
        ranks = {None if value.shape is None else len(value.shape) for value in sources}
        aligned = group.axis == -1 or (len(ranks) == 1 and None not in ranks)
        with_vector = any(_is_channel_vector(group, value) for value in node.inputs)
        return sources if with_vector or (len(sources) == 2 and aligned) else []
    return []
