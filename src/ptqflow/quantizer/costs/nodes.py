"""The cost of one node in one precision. `conversions.py` has the costs between nodes."""

import functools

import onnx_ir as ir

from ptqflow.backends.node_settings import Bits
from ptqflow.core.plan import QUANTIZED, Precision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.quantizer.costs.activations import ActivationNoise
from ptqflow.quantizer.costs.choices import Choices
from ptqflow.quantizer.costs.solver import Cost
from ptqflow.quantizer.costs.timing import Timing
from ptqflow.quantizer.costs.weights import WeightCosts

# An estimate of 16-bit time over 8-bit time: two passes through an 8-bit unit, twice the memory.
TIME_OF_16_BITS = 2
# This factor turns the noise of 16-bit weights into a penalty. Only layers that predict a length,
# such as a speech duration, get 16-bit weights. If their noise counted as noise, a demand for less
# noise would make those layers float, and grow the file.
CHANGED_LENGTH_PENALTY = 4

# A rescale shrinks a layer's input outliers, as SmoothQuant does. Its effect is the factor by which
# the layer's noise falls, and the cost of the nodes that it adds.
Effect = tuple[float, Cost]
NO_EFFECT: Effect = 1.0, Cost()


class NodeCosts:
    def __init__(
        self,
        choices: Choices,
        timing: Timing,
        activations: ActivationNoise,
        weights: WeightCosts,
        bits: Bits,
    ) -> None:
        self.choices, self.timing, self.activations = choices, timing, activations
        self._weights, self._bits = weights, bits
        self._in_blocks = choices.settings.uses_block_kernels()
        # Cached, because the solver runs again for each set of rescales, on mostly the same costs.
        self.cost = functools.cache(self._cost)
        self.weight_noise = functools.cache(self._weight_noise)

    def constants_cost(self, node: ir.Node, precision: Precision) -> Cost:
        """Return the cost of a node that reads a large constant, such as an embedding table."""
        time = self.timing.node(node, precision == "dynamic")
        if precision == "float":
            return Cost(time)
        noise = self._weights.noise(node, precision, self._bits.get(edit.name(node)))
        if precision == "dynamic":
            # The LSTM kernel quantizes its input, and its state in each step.
            noise += self.activations.dynamic((edit.operand(node), *node.outputs))
        return Cost(time, noise)

    def _cost(self, node: ir.Node, precision: Precision, effect: Effect) -> Cost:
        if precision == "integer16":
            in_8_bits = self.cost(node, "integer", effect)
            time = TIME_OF_16_BITS * in_8_bits.time
            return Cost(time, self._int16_noise(node), in_8_bits.penalty)
        if layer := self.choices.layers.get(node):
            return self._layer_cost(layer, precision, effect)
        if precision == "float" and self.choices.target.capabilities.int16_dtype:
            # A chip with int16 runs floats in float16. The solver does not model conversions
            # between int16 and float, so their time is added to the node's.
            values = (*roles.data_inputs(node), *node.outputs)
            converting = sum(map(self.timing.quantizing, values))
            time = self.cost(node, "integer16", effect).time + converting
            return Cost(time, self.activations.float16(values))
        is_integer = precision == "integer"
        time = 0 if self._is_fused(node, is_integer) else self.timing.node(node, is_integer)
        return Cost(time, self.activations.constant_operands(node) if is_integer else 0)

    def _layer_cost(self, layer: Layer, precision: Precision, effect: Effect) -> Cost:
        timing = self.timing
        if precision not in QUANTIZED:
            time = timing.layer(layer, "float")
            if self.choices.floats_are_half:
                time = min(time, TIME_OF_16_BITS * timing.layer(layer, "integer"))
            return Cost(time)
        noise = self.weight_noise(layer.node, precision)
        if precision == "weights16":
            return Cost(timing.layer(layer, "float"), penalty=CHANGED_LENGTH_PENALTY * noise)
        if precision == "weights":
            # The input stays float, so a rescale is not needed and `effect` is ignored.
            return Cost(timing.layer(layer, self._weights_only_kernel(layer)), noise)
        if precision == "dynamic":
            noise += self.activations.dynamic_input(layer)
        gain, added_nodes = effect
        return Cost(timing.layer(layer, precision), noise / gain) + added_nodes

    def _weights_only_kernel(self, layer: Layer) -> str:
        if self._in_blocks and layer.is_plain and not layer.is_conv:
            return "blocks"
        return "float" if self.choices.unpacks_weights else "weights"

    def _is_fused(self, node: ir.Node, is_integer: bool) -> bool:
        """Tell whether the time of another node's kernel includes this node."""
        choices = self.choices
        layer = choices.layers.get(choices.leaders[node])
        is_bias = layer is not None and layer.bias_add is node
        is_in_pattern = choices.pattern_starts.get(node, node) is not node
        is_residual = is_integer and choices.quantizers[node].fused_into is not None
        return is_bias or is_in_pattern or is_residual

    def _int16_noise(self, node: ir.Node) -> float:
        """Sum the noise of the weights, the outputs, and the inputs that come from float nodes."""
        inputs = [v for v in roles.data_inputs(node) if v.producer() not in self.choices.leaders]
        outputs = () if roles.moves_values(node) else node.outputs
        noise = self.weight_noise(node, "integer16") if node in self.choices.layers else 0.0
        for value in (*inputs, *outputs):
            noise += self.activations.int16(value)
        return noise

    def _weight_noise(self, node: ir.Node, precision: Precision) -> float:
        layer = self.choices.layers[node]
        input_qparams = self.activations.qparams(layer.input) if precision == "integer" else None
        return self._weights.noise(node, precision, self._bits.get(layer.name), input_qparams)
