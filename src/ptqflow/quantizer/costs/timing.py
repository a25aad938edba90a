"""Predict the time of each node and conversion from a time table, in nanoseconds.

The formulas follow ONNX Runtime's CPU kernels. Each is linear in the table's rates, so that the
profiler can fit those by least squares.
"""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from ptqflow.core.time_table import TimeTable
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.layer import WEIGHTED, Layer, layers_of
from ptqflow.graph.patterns import pattern_reading

# These take no time: they only reshape memory, or read no values.
FREE = roles.SHAPE_OPERATORS | set("Reshape Flatten Squeeze Unsqueeze Identity Constant".split())
COPYING = roles.MOVING | {"Concat", "Pad", "Cast", "ConstantOfShape"}
POOLING = frozenset({"MaxPool", "AveragePool"})
REDUCING = set("GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax ReduceMin ReduceSum".split())
# Each operator's time for one element, as a multiple of a Sigmoid's.
FUNCTIONS = dict.fromkeys("Sigmoid Tanh Exp Log Sqrt Pow Sin Cos Elu Softplus".split(), 1)
FUNCTIONS |= dict.fromkeys("Erf Gelu Softmax LogSoftmax LayerNormalization".split(), 2)
FUNCTIONS |= dict.fromkeys("InstanceNormalization GroupNormalization".split(), 2)
# ONNX Runtime's fast Conv kernels need a multiple of 4 channels, and work on blocks of 16.
CHANNEL_STEP, CHANNEL_BLOCK = 4, 16
# `_is_feature_map` looks this many nodes upstream for a Conv. Failing that, it checks for rank 4.
MAX_STEPS = 8
# An estimate: the time to read a weight again from the cache, as a share of the first time.
CACHED = 1 / 3


class Timing:
    """Predicts times from a table. `size` gives a tensor's mean number of elements in a run."""

    def __init__(self, table: TimeTable, size: Callable[[ir.Value], float]) -> None:
        self._table, self._size = table, size
        self._is_fused = functools.cache(_is_fused)
        self._is_feature_map = functools.cache(_is_feature_map)

    def layer(self, layer: Layer, precision: str) -> float:
        """A layer's time with its bias, but without a static layer's Q/DQ conversions.

        The precision "blocks" is MatMulNBits: it reads quantized weights, at about float speed.
        """
        table, weights = self._table, math.prod(layer.shape)
        reads_integers = precision in ("integer", "dynamic", "blocks")
        reading = table.weight_integer if reads_integers else table.weight_float
        time = table.kernel + weights * reading
        if precision == "weights":
            by_rows = layer.axis == 0
            rate = table.weight_dequantized_conv if by_rows else table.weight_dequantized_matmul
            time += table.kernel + weights * rate
        if precision == "dynamic":
            sharing = sum(Layer.of(node) is not None for node in layer.input.consumers())
            time += (table.kernel + self._size(layer.input) * table.measure) / sharing
        computing = self._conv if layer.channel_axis == 1 else self._matmul
        return time + computing(layer, precision)

    def node(self, node: ir.Node, is_integer: bool) -> float:
        """The time of a node that is neither a layer nor a layer's bias."""
        table, kind = self._table, edit.kind(node)
        if kind in FREE or not node.outputs or self._is_fused(node, is_integer):
            return 0.0
        outputs = max(map(self._size, node.outputs))
        if kind in RECURRENT:
            return self._recurrent(node, is_integer)
        if kind in WEIGHTED:
            rate = table.matmul_integer if is_integer else table.matmul_float
            work = multiply_adds(node, self._size)
            return table.kernel + work * rate + outputs * table.output_float
        arithmetic = table.arithmetic_integer if is_integer else table.arithmetic_float
        copy = table.copy_integer if is_integer else table.copy_float
        if kind in POOLING:
            window = math.prod(edit.attribute(node, "kernel_shape", ()))
            rate = table.depthwise_integer if is_integer else table.depthwise_float
            return table.kernel + outputs * (copy + window * rate)
        if kind in REDUCING:
            return table.kernel + self._size(edit.operand(node)) * copy
        if kind == "Resize" and is_integer:
            return table.kernel + outputs * table.resize_integer
        if kind in COPYING:
            return table.kernel + sum(map(self._size, node.outputs)) * copy
        if is_integer and kind in (*FUNCTIONS, "LeakyRelu"):
            return table.kernel + outputs * table.function_integer
        if kind in FUNCTIONS:
            return table.kernel + outputs * FUNCTIONS[kind] * table.function_float
        return table.kernel + outputs * arithmetic

    def quantizing(self, value: ir.Value) -> float:
        table, layout = self._table, self.dequantizing(value)  # The same reorders, in reverse.
        return table.kernel + self._size(value) * table.quantize + layout

    def dequantizing(self, value: ir.Value) -> float:
        """The time to reorder a tensor from NHWC to NCHWc, paid once for all float consumers."""
        reorders = 2 * self._table.kernel + self._size(value) * self._table.border_layout
        return self._is_feature_map(value) * reorders

    def dequantizing_for(self, value: ir.Value, consumer: ir.Node) -> float:
        """The time of one consumer's DequantizeLinear, and of any fusion that it prevents."""
        table, size = self._table, self._size(value)
        unfused = self._is_fused(consumer, False) * (table.kernel + size * table.arithmetic_float)
        return table.kernel + size * table.dequantize + unfused

    def total(self, graph: ir.Graph, precision: Callable[[ir.Node], str]) -> float:
        """A whole run's time on ONNX Runtime's CPU kernels, for a given precision of each node.

        The profiler fits the time table to this sum. For the solver, `estimate.py` adds up the same
        terms, but by each target's rules of fusion and conversion.
        """
        layers = {layer.node: layer for layer in layers_of(graph)}
        biases = {layer.bias_add for layer in layers.values()}
        integer = {node for node in graph if precision(node) == "integer"} - biases
        time = sum(self.layer(layer, precision(node)) for node, layer in layers.items())
        others = (node for node in graph if not (node in layers or node in biases))
        time += sum(self.node(n, n in integer or precision(n) == "dynamic") for n in others)
        # An integer Gemm or MatMul outputs floats.
        written = {v for n in integer if n.op_type not in ("Gemm", "MatMul") for v in n.outputs}
        read = {value for node in integer for value in roles.data_inputs(node)}
        for value in edit.values_of(graph).values():
            consumers = {n for n in value.consumers() if edit.kind(n) not in roles.SHAPE_OPERATORS}
            if value in read and value not in written:
                time += self.quantizing(value)
            elif value in written and (consumers - integer or value.is_graph_output()):
                time += self.dequantizing(value)
                time += sum(self.dequantizing_for(value, node) for node in consumers - integer)
                time += value.is_graph_output() * self._size(value) * self._table.dequantize
        return time

    def _conv(self, layer: Layer, precision: str) -> float:
        table = self._table
        inputs, outputs = self._size(layer.input), self._size(layer.output)
        if layer.is_conv:
            multiplies = outputs * layer.fan_in
            is_pointwise = math.prod(layer.shape[2:]) == 1
            windows = 0 if is_pointwise else multiplies * layer.groups / layer.channels
        else:
            multiplies = inputs * math.prod(layer.shape[1:])
            windows = multiplies / layer.shape[0]
        dense = not layer.is_depthwise
        if precision == "integer":
            rate = table.conv_integer if dense else table.depthwise_integer
            if not dense and layer.channels % CHANNEL_BLOCK:
                rate = table.depthwise_integer_uneven
            is_direct = layer.is_conv and layer.groups == 1 and layer.shape[1] % CHANNEL_STEP == 0
            copying = (dense and not is_direct) * windows / layer.fan_in * table.window_integer
            return multiplies * rate + outputs * table.output_integer + copying
        if precision not in ("weights", "dynamic") and _is_packed(layer):
            rate = table.conv_float if dense else table.depthwise_float
            # The model's inputs and outputs must be reordered to and from the blocked layout,
            # except for an input with less than one block of channels.
            reordered = inputs * (layer.input.is_graph_input() and layer.shape[1] >= CHANNEL_BLOCK)
            reordered += outputs * roles.after_clamp(layer.output).is_graph_output()
            multiplies *= _padding(layer.channels)
            if layer.shape[1] >= CHANNEL_BLOCK:
                multiplies *= _padding(layer.shape[1])
            return multiplies * rate + outputs * table.output_float + reordered * table.layout
        if precision == "dynamic":
            rate = table.conv_dynamic if dense else table.depthwise_dynamic
            # ConvInteger comes with separate kernels that quantize, cast and scale.
            time = 3 * table.kernel + outputs * table.output_dynamic
            time += windows * dense * table.window_float
        else:
            rate = table.conv_weights if dense else table.depthwise_weights
            time = outputs * table.output_float + windows * dense * table.window_float
        # Unlike its float neighbours, this Conv is not in the blocked layout, so both ends reorder.
        return time + multiplies * rate + _is_packed(layer) * (inputs + outputs) * table.layout

    def _matmul(self, layer: Layer, precision: str) -> float:
        table, outputs = self._table, self._size(layer.output)
        depth = layer.fan_in / math.prod(layer.shape[:-2])
        bias = table.kernel + outputs * table.arithmetic_float
        if precision not in ("integer", "dynamic"):
            return outputs * (depth * table.matmul_float + table.output_float)
        time = outputs * (depth * table.matmul_integer + table.output_matmul)
        return time + (bias if precision == "integer" and layer.bias_add else 0)

    def _recurrent(self, node: ir.Node, is_integer: bool) -> float:
        """The input weights W are read once for all time steps, and the weights R in every step."""
        table, x, w = self._table, edit.operand(node), edit.operand(node, 1)
        product = table.matmul_integer if is_integer else table.matmul_float
        reading = table.weight_integer if is_integer else table.weight_float
        steps, gates = self._size(x) / (_length(w, -1) or 1), _count(w) / (_length(w, -1) or 1)
        each_step = _count(edit.operand(node, 2)) * reading * CACHED + gates * table.function_float
        # An integer LSTM quantizes its state in each step. `kernel / 4` estimates that time.
        each_step += is_integer * (table.kernel / 4 + gates * table.output_matmul)
        return table.kernel + _count(w) * (reading + steps * product) + steps * each_step


def multiply_adds(node: ir.Node, size: Callable[[ir.Value], float]) -> float:
    """Count the multiply-adds of a layer, a product of two activations, or a recurrent node."""
    if layer := Layer.of(node):
        if node.op_type == "ConvTranspose":
            return size(layer.input) * math.prod(layer.shape[1:])
        stacked = 1 if layer.is_conv else math.prod(layer.shape[:-2])
        return size(layer.output) * layer.fan_in / stacked
    left, right, outputs = edit.operand(node), edit.operand(node, 1), size(node.outputs[0])
    if node.op_type in RECURRENT:
        steps = size(left) / (_length(right, -1) or 1)
        return steps * sum(_count(edit.operand(node, index)) for index in (1, 2))
    if node.op_type.startswith("Conv"):
        return outputs * size(right) / (_length(right, 0) or 1)
    depth = (_length(left, -1) or _length(right, -2)) if node.op_type == "MatMul" else None
    # Without static shapes, solve for the shared dimension K from the sizes M*K, K*N and M*N.
    return outputs * (depth or math.sqrt(size(left) * size(right) / (outputs or 1)))


def _is_packed(layer: Layer | None) -> bool:
    """Whether a float Conv runs in blocks of channels (NCHWc), with its weights packed ahead."""
    if layer is None or not layer.is_conv or len(layer.shape) != 4:
        return False
    if layer.groups == 1:
        return layer.shape[1] < CHANNEL_BLOCK or layer.shape[1] % CHANNEL_STEP == 0
    if layer.is_depthwise:
        return layer.channels % CHANNEL_STEP == 0
    return layer.shape[1] % CHANNEL_BLOCK == layer.channels // layer.groups % CHANNEL_BLOCK == 0


def _padding(channels: int) -> float:
    """The factor by which a packed Conv's work grows from padding its last block of channels."""
    return math.ceil(channels / CHANNEL_BLOCK) * CHANNEL_BLOCK / channels


def _is_fused(node: ir.Node, is_integer: bool) -> bool:
    """Whether ONNX Runtime fuses this node into another node's kernel."""
    kind, sources = edit.kind(node), edit.activations(node)
    if is_integer:
        return roles.clamp_bounds(node) is not None
    producers = [value.producer() for value in sources if edit.only_consumer(value)]
    if roles.clamp_bounds(node) or kind == "LeakyRelu":
        return any(n and (n.op_type in ("Conv", "Gemm") or _is_residual(n)) for n in producers)
    if kind == "Mul":
        matches = filter(None, map(pattern_reading, sources))
        return any(m.name == "SiLU" and m.gate and m.nodes[-1] is node for m in matches)
    return _is_residual(node)


def _is_residual(node: ir.Node) -> bool:
    """Whether the node is a residual Add that fuses into the packed Conv before it."""
    terms = edit.activations(node)
    if edit.kind(node) != "Add" or len(terms) != 2:
        return False
    return any(edit.only_consumer(term) and _is_packed(Layer.of(term.producer())) for term in terms)


def _is_feature_map(value: ir.Value) -> bool:
    """Whether the tensor is a channels-first feature map, whose layout a conversion changes."""
    if any(edit.kind(node) == "Conv" for node in value.consumers()):
        return True
    for _ in range(MAX_STEPS):
        producer = value.producer()
        if producer is None or edit.kind(producer) in (*WEIGHTED, *FREE, "Transpose"):
            return edit.kind(producer) in ("Conv", "ConvTranspose")
        if not (sources := edit.activations(producer)):
            break
        value = sources[0]
    return value.shape is not None and len(value.shape) == 4


def _length(value: ir.Value, axis: int) -> int | None:
    shape = value.shape
    length = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return length if isinstance(length, int) else None


def _count(value: ir.Value) -> int:
    return value.const_value.size if value.const_value is not None else 0
