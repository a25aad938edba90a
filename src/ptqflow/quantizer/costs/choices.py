"""The solver's variables: which nodes have a choice of precision, and what each may choose."""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import HALF, Precision
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import Constant
from ptqflow.graph.decisions import upstream_of_lengths
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.assignment.layers import fallback_precisions, legal_precisions


class Choices:
    """Lists the precisions that each node may take.

    Nodes fused into one kernel share a precision. It is chosen for one of them, the leader.
    """

    def __init__(
        self, model: ir.Model, statistics: Statistics, target: Target, options: QuantizeOptions
    ) -> None:
        graph, capabilities = model.graph, target.capabilities
        self.graph, self.target, self.settings = graph, target, NodeSettings(graph, target, options)
        # This assignment makes as many nodes integer as possible. The solver chooses a precision
        # only for those nodes and for the layers.
        self.preferred = assign(model, target, options, statistics)
        self.quantizers = self.settings.quantizers
        self.layers = {layer.node: layer for layer in layers_of(graph)}
        # For each node of a fused pattern, the pattern's first node.
        self.pattern_starts = {
            node: match.nodes[0]
            for match in fused_patterns(graph, target.operators)
            for node in match.nodes
        }
        self.leaders = self._find_leaders()
        # Whether weights are dequantized once, at load. That is faster, but saves no memory.
        self.unpacks_weights = capabilities.unpacks_weights and options.mode in ("auto", "static")
        dtype = target.float_dtype(options)
        self.floats_are_half = dtype in HALF and dtype == capabilities.sensitive_dtype
        # These nodes predict a length, such as a speech duration. 8-bit weights could change the
        # rounded length, so their layers are offered 16-bit weights too.
        has_int16 = self.unpacks_weights and "int16" in capabilities.activation_dtypes
        self._before_lengths = upstream_of_lengths(graph) if has_int16 else set()

    def precisions(self, leader: ir.Node) -> list[Precision]:
        """List a leader's precisions, the preferred one first."""
        if layer := self.layers.get(leader):
            preferred = self.preferred[layer.name].precision
            preferred = "float" if preferred in HALF else preferred
            legal = [preferred, *fallback_precisions(layer, preferred, self.settings)]
            if leader in self._before_lengths and legal[-2:] == ["weights", "float"]:
                legal.insert(-1, "weights16")
            return legal
        static = self.target.static_precisions(self.settings.options(leader))
        # A target with int16 runs float nodes in float16. If the user asked for 8 bits, both
        # int16 and float are ruled out.
        capabilities = self.target.capabilities
        is_held_to_8_bits = capabilities.int16_dtype and "integer16" not in static
        if is_held_to_8_bits or capabilities.integers_only or self.settings.is_fixed(leader):
            return ["integer"]
        return [*static, "float"]

    def constant_precisions(
        self, constants: dict[ir.Node, list[Constant]]
    ) -> dict[ir.Node, list[Precision]]:
        """List the precisions of each float node whose large constants can be quantized."""
        ruled_out = self.settings.ruled_out()
        return {
            node: legal
            for node in constants
            if node not in self.leaders
            and self.preferred[edit.name(node)].precision not in HALF
            and edit.name(node) not in ruled_out
            and (legal := legal_precisions(constants[node], self.settings))
        }

    def _find_leaders(self) -> dict[ir.Node, ir.Node]:
        """Map each node that has a choice to its leader, in running order."""
        biases = {layer.bias_add: node for node, layer in self.layers.items()}
        leaders: dict[ir.Node, ir.Node] = {}
        for node in self.graph:
            if node in self.layers or node in biases:
                leaders[node] = biases.get(node, node)
            elif self.preferred[edit.name(node)].precision == "integer":
                source = edit.operand(node)
                producer = source.producer()
                # A Relu or Clip that is a tensor's only consumer folds into the tensor's quantizer.
                is_folded = roles.clamp_bounds(node) and edit.only_consumer(source) is node
                if is_folded and producer in leaders:
                    leaders[node] = leaders[producer]
                else:
                    fused_into = self.quantizers[node].fused_into
                    leaders[node] = fused_into or self.pattern_starts.get(node, node)
        return leaders
