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
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.patterns import pattern_reading
from ptqflow.quantizer.costs.layouts import CHANNEL_STEP, POOLS, Layouts, is_conv_activation, length
from ptqflow.quantizer.costs.measured import measured_time

# These take no time: they only reshape memory, or read no values.
FREE = roles.SHAPE_OPERATORS | set("Reshape Flatten Squeeze Unsqueeze Identity Constant".split())
COPYING = roles.MOVING | {"Concat", "Pad", "Cast", "ConstantOfShape"}
REDUCING = set("GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax ReduceMin ReduceSum".split())
# Each operator's time for one element, as a multiple of a Sigmoid's.
FUNCTIONS = dict.fromkeys("Sigmoid Tanh Exp Log Sqrt Pow Sin Cos".split(), 1)
FUNCTIONS |= dict.fromkeys("Erf Gelu Softmax LogSoftmax LayerNormalization".split(), 2)
FUNCTIONS |= dict.fromkeys("InstanceNormalization GroupNormalization".split(), 2)
FUNCTIONS |= {"Where": 3, "Elu": 7, "Selu": 7, "Softplus": 7}
# Matrix products and integer Convs compute 16 output channels at once. Other integer kernels take
# channels in eights, and the rest one by one.
PANEL, VECTOR = 16, 8
# About 16 MB of weights stay in a CPU's cache between runs, and are read in a third of the time.
CACHE_BYTES, CACHED = 16e6, 1 / 3


class Timing:
    """Predicts times from a table. `size` gives a tensor's mean number of elements in a run."""

    def __init__(
        self, graph: ir.Graph, table: TimeTable, size: Callable[[ir.Value], float]
    ) -> None:
        self._table, self._size = table, size
        self.layouts = Layouts(graph, table.channel_block)
        self._is_fused = functools.cache(self._fuses)
        self._weights = sum(map(_count, graph.initializers.values()))

    def layer(self, layer: Layer, precision: str) -> float:
        """A layer's time with its bias, but without a static layer's Q/DQ conversions.

        The precision "blocks" is MatMulNBits: it reads quantized weights, at about float speed.
        """
        if (own := measured_time(self._table, layer.node, precision, self._size)) is not None:
            return own
        table, weights = self._table, math.prod(layer.shape)
        reads_integers = precision in ("integer", "dynamic", "blocks")
        time = table.kernel + weights * self._reading(reads_integers)
        if precision == "weights":
            by_rows = layer.axis == 0
            rate = table.weight_dequantized_conv if by_rows else table.weight_dequantized_matmul
            time += table.kernel + weights * rate
        if precision == "dynamic":
            sharing = sum(Layer.of(node) is not None for node in layer.input.consumers())
            time += (table.kernel + self._size(layer.input) * table.measure) / sharing
        if layer.channel_axis != 1:
            return time + self._matmul(layer, precision)
        if precision == "integer":
            return time + self._integer_conv(layer)
        return time + self._float_conv(layer, precision)

    def node(self, node: ir.Node, is_integer: bool) -> float:
        """The time of a node that is neither a layer nor a layer's bias."""
        precision = "integer" if is_integer else "float"
        if (own := measured_time(self._table, node, precision, self._size)) is not None:
            return own
        if is_integer:
            return 0.0 if roles.clamp_bounds(node) else self._kernel(node, is_integer)
        return self._reorders(node) + (0 if self._is_fused(node) else self._kernel(node, False))

    def call(self) -> float:
        """The time to start a run and to hand over its results."""
        return self._table.call

    def broadcast(self, elements: float, span: float, is_integer: bool) -> float:
        """The time of an Add or Mul with a small operand, which repeats after `span` elements."""
        rate = self._table.arithmetic_integer if is_integer else self._table.arithmetic_float
        return self._table.kernel + elements * (rate + self._table.span / max(span, 1))

    def bias_add(self, layer: Layer) -> float:
        """The time of the Add after a MatMul. With static sizes, the two become one Gemm."""
        shape = layer.output.shape
        if not layer.bias_add or (shape is not None and (len(shape) == 2 or shape.is_static())):
            return 0.0
        return self.broadcast(self._size(layer.output), layer.channels, is_integer=False)

    def gate_scaling(self, gate: ir.Node, is_integer: bool) -> float:
        """The time of the Mul that equalization puts before the gate of x * gate(x)."""
        table, size = self._table, self._size(gate.outputs[0])
        if is_integer:
            return table.kernel + size * table.arithmetic_integer
        # In float, it also splits a fused kernel, and takes the tensor out of the blocked layout.
        reorders = 2 * (gate in self.layouts.blocked) * self.reordering(gate.outputs[0])
        row = length(gate.outputs[0], -1) or size
        product = table.kernel + size * table.arithmetic_float
        return self.broadcast(size, row, False) + product + reorders

    def quantizing(self, value: ir.Value) -> float:
        table, layout = self._table, self.dequantizing(value)  # The same transpose, in reverse.
        return table.kernel + self._size(value) * table.quantize + layout

    def dequantizing(self, value: ir.Value) -> float:
        """The time to transpose a tensor from NHWC, paid once for all float consumers."""
        table = self._table
        rate = table.border_layout if (length(value, 1) or VECTOR) >= VECTOR else table.transpose
        return self.layouts.is_feature_map(value) * (table.kernel + self._size(value) * rate)

    def reordering(self, value: ir.Value) -> float:
        """The time to bring a float tensor into the blocked layout, or out of it."""
        return self._table.kernel + self._size(value) * self._table.layout

    def dequantizing_for(self, value: ir.Value, consumer: ir.Node | None) -> float:
        """The time of one consumer's DequantizeLinear, and of any fusion that it prevents."""
        unfused = self._kernel(consumer, False) if consumer and self._is_fused(consumer) else 0
        return self._table.kernel + self._size(value) * self._table.dequantize + unfused

    def _reading(self, is_integer: bool) -> float:
        rate, width = (
            (self._table.weight_integer, 1) if is_integer else (self._table.weight_float, 4)
        )
        return rate * (CACHED if self._weights * width <= CACHE_BYTES else 1)

    def _reorders(self, node: ir.Node) -> float:
        return sum(map(self.reordering, self.layouts.reordered_by(node)))

    def _kernel(self, node: ir.Node, is_integer: bool) -> float:
        table, kind = self._table, edit.kind(node)
        if kind in FREE or not node.outputs:
            return 0.0
        outputs, sources = max(map(self._size, node.outputs)), roles.data_operands(node)
        copy = table.copy_integer if is_integer else table.copy_float
        if kind in RECURRENT:
            return self._recurrent(node, is_integer)
        if kind in WEIGHTED:
            rate = table.matmul_integer if is_integer else table.matmul_float
            work = multiply_adds(node, self._size)
            return table.kernel + work * rate + outputs * table.output_float
        if kind in POOLS:
            return table.kernel + outputs * (copy + self._pooling(node, is_integer))
        if kind in REDUCING:
            return table.kernel + self._size(edit.operand(node)) * copy
        if kind == "Resize" and (is_integer or node not in self.layouts.blocked):
            rate = table.resize_integer if is_integer else copy + table.scalar
            return table.kernel + outputs * rate
        if kind == "Transpose" and not _keeps_last_axis(node):
            return table.kernel + outputs * table.transpose
        if kind in COPYING:
            # In NHWC, channels are joined or split one pixel at a time.
            channels = self.layouts.channels.get(sources[0]) if is_integer and sources else None
            pixels = self._size(sources[0]) / channels if channels else 0
            copies = sum(map(self._size, node.outputs)) * copy
            return table.kernel + copies + pixels * len(sources) * table.piece
        if is_integer and kind in (*FUNCTIONS, "LeakyRelu"):
            return table.kernel + outputs * table.function_integer
        if kind in FUNCTIONS:
            return table.kernel + outputs * FUNCTIONS[kind] * table.function_float
        small = min(sources, key=self._size, default=None)
        if small is not None and 1 < self._size(small) < outputs:
            return self.broadcast(outputs, self._span(small, node, is_integer), is_integer)
        rate = table.arithmetic_integer if is_integer else table.arithmetic_float
        return table.kernel + max(sum(map(self._size, sources)), outputs) * rate / 2

    def _span(self, small: ir.Value, node: ir.Node, is_integer: bool) -> float:
        """Count the elements that a broadcast handles in one call of its vector kernel."""
        is_channels_last = is_integer and node.outputs[0] in self.layouts.channels
        if length(small, 1 if is_channels_last else -1) == 1:
            return self._size(node.outputs[0]) / self._size(small)
        return self._size(small) if is_channels_last else length(small, -1) or self._size(small)

    def _pooling(self, node: ir.Node, is_integer: bool) -> float:
        """The time of a pool's window, for one element of its output."""
        table, taps = self._table, math.prod(edit.attribute(node, "kernel_shape", ()))
        channels = self.layouts.channels.get(edit.operand(node))
        if not is_integer:
            return taps * (table.pool_float if node in self.layouts.blocked else table.pool_plain)
        if node.op_type == "AveragePool":
            return table.scalar + taps * table.pool_integer
        if channels is None:
            return taps * 4 * table.scalar  # With no Conv before it, the pool is not in NHWC.
        return taps * (table.tap_integer + channels % VECTOR * table.scalar) / channels

    def _integer_conv(self, layer: Layer) -> float:
        table, outputs = self._table, self._size(layer.output)
        pixels, width = outputs / layer.channels, layer.channels // layer.groups
        time = outputs * table.output_integer
        time += pixels * layer.taps * (layer.taps > 1) * table.tap_integer
        if layer.is_depthwise and layer.channels > 1:
            if layer.channels % PANEL == 0:
                return time + outputs * layer.taps * table.depthwise_integer
            rest = pixels * (
                table.row_integer + layer.channels % VECTOR * layer.taps * table.scalar
            )
            return time + rest + outputs * layer.taps * table.depthwise_integer_uneven
        multiplies = multiply_adds(layer.node, self._size)
        is_even = layer.shape[1] % CHANNEL_STEP == width % VECTOR == 0
        if layer.groups == 1 and is_even and width >= PANEL:
            return time + multiplies * _padding(width, PANEL) * table.conv_integer
        # Without a direct kernel, im2col copies each window into a row of a matrix product.
        # Neighbouring pixels are one piece of memory, unless groups cut them apart.
        pieces = layer.taps / (layer.shape[-1] if layer.groups == 1 else 1)
        row = (layer.taps > 1) * (table.window_integer + pieces * table.piece)
        row += table.row_integer + layer.fan_in * table.input_integer
        product = multiplies * _padding(width, PANEL) * table.matmul_integer
        return time + pixels * layer.groups * row + product + outputs * table.output_matmul

    def _float_conv(self, layer: Layer, precision: str) -> float:
        table, block, node = self._table, self._table.channel_block, layer.node
        outputs, dense = self._size(layer.output), not layer.is_depthwise
        multiplies = multiply_adds(node, self._size)
        if precision == "float" and node in self.layouts.blocked:
            rate = table.conv_float if dense else table.depthwise_float
            if dense and self.layouts.reads_blocks(node):
                multiplies *= _padding(layer.shape[1], block)
            # The kernel computes four blocks at once. With one or two left, its units must wait.
            blocks = math.ceil(layer.channels / layer.groups / block)
            lone = (
                multiplies
                / blocks
                * table.conv_float_lone
                * dense
                * {1: 1, 2: 1 / 2}.get(blocks % 4, 0)
            )
            time = multiplies * rate + lone + outputs * table.output_float
            return time * _padding(layer.channels, block) + self._reorders(node)
        if layer.is_conv:
            windows = (layer.taps > 1) * multiplies * layer.groups / layer.channels
        else:
            windows = multiplies / layer.shape[0]
        time = windows * dense * table.window_float
        if precision == "dynamic":
            rate = table.conv_dynamic if dense else table.depthwise_dynamic
            # ConvInteger comes with separate kernels that quantize, cast and scale.
            multiplies *= _padding(layer.channels, PANEL)
            time += 3 * table.kernel + outputs * table.output_dynamic
        else:
            rate = table.conv_weights if dense else table.depthwise_weights
            time += outputs * table.output_plain
        if node in self.layouts.blocked:
            # Only constant float weights allow the blocked layout, so the neighbours must reorder.
            time += self.reordering(layer.input) + self.reordering(layer.output)
        return time + multiplies * rate

    def _matmul(self, layer: Layer, precision: str) -> float:
        table, outputs = self._table, self._size(layer.output)
        multiplies = multiply_adds(layer.node, self._size) * _padding(layer.channels, PANEL)
        time = 0.0 if precision == "dynamic" else self.bias_add(layer)  # That kernel adds any bias.
        if precision not in ("integer", "dynamic"):
            return time + multiplies * table.matmul_float + outputs * table.output_float
        if precision == "integer" and roles.after_clamp(layer.output) is not layer.output:
            time += table.kernel + outputs * table.barrier
        time += self._size(layer.input) * table.input_integer + outputs * table.output_matmul
        return (
            time + multiplies * table.matmul_integer + outputs / layer.channels * table.row_integer
        )

    def _recurrent(self, node: ir.Node, is_integer: bool) -> float:
        """The input weights W are read once for all time steps, and the weights R in every step."""
        table, x, w = self._table, edit.operand(node), edit.operand(node, 1)
        product = table.matmul_integer if is_integer else table.matmul_float
        reading = table.weight_integer if is_integer else table.weight_float
        steps, gates = self._size(x) / (length(w, -1) or 1), _count(w) / (length(w, -1) or 1)
        each_step = _count(edit.operand(node, 2)) * reading * CACHED + gates * table.gate
        # A step costs a quarter of a kernel launch. An integer one also quantizes its state.
        each_step += (1 + is_integer) * table.kernel / 4
        once = table.kernel + _count(w) * self._reading(is_integer)
        return once + steps * (_count(w) * product + each_step)

    def _fuses(self, node: ir.Node) -> bool:
        """Whether ONNX Runtime fuses this float node into another node's kernel."""
        kind, sources = edit.kind(node), edit.activations(node)
        if kind == "Mul":
            matches = filter(None, map(pattern_reading, sources))
            gated = (m.name for m in matches if m.gate and m.nodes[-1] is node)
            return any(name == "SiLU" or node in self.layouts.blocked for name in gated)
        producers = [
            p for value in sources if edit.only_consumer(value) and (p := value.producer())
        ]
        if kind == "Add":
            return node in self.layouts.blocked and any(map(Layer.of, producers))
        after_residual = any(p.op_type == "Add" and self._is_fused(p) for p in producers)
        return bool(roles.clamp_bounds(node) and (is_conv_activation(node) or after_residual))


def multiply_adds(node: ir.Node, size: Callable[[ir.Value], float]) -> float:
    """Count the multiply-adds of a layer, a product of two activations, or a recurrent node."""
    if layer := Layer.of(node):
        if node.op_type == "ConvTranspose":
            return size(layer.input) * math.prod(layer.shape[1:])
        stacked = 1 if layer.is_conv else math.prod(layer.shape[:-2])
        return size(layer.output) * layer.fan_in / stacked
    left, right, outputs = edit.operand(node), edit.operand(node, 1), size(node.outputs[0])
    if node.op_type in RECURRENT:
        steps = size(left) / (length(right, -1) or 1)
        return steps * sum(_count(edit.operand(node, index)) for index in (1, 2))
    if node.op_type.startswith("Conv"):
        return outputs * size(right) / (length(right, 0) or 1)
    depth = (length(left, -1) or length(right, -2)) if node.op_type == "MatMul" else None
    # Without static shapes, solve for the shared dimension K from the sizes M*K, K*N and M*N.
    return outputs * (depth or math.sqrt(size(left) * size(right) / (outputs or 1)))


def _padding(channels: int, block: int) -> float:
    """The factor by which a kernel's work grows from padding its last block of channels."""
    return math.ceil(channels / block) * block / channels


def _keeps_last_axis(transpose: ir.Node) -> bool:
    order = edit.attribute(transpose, "perm", ())
    return bool(order and order[-1] == len(order) - 1)


def _count(value: ir.Value) -> int:
    return value.const_value.size if value.const_value is not None else 0
