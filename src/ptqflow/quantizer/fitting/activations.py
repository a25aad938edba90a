"""Choose a scale and zero point for each tensor that an integer node reads or writes.

A Relu or Clip shares its parameters with its input, so that the quantizer does the clamping.
Tensors that are only moved or concatenated share theirs, so that nothing is rounded twice.
Tensors that share parameters form a group. Its anchor is the tensor whose statistics set its range.
"""

from collections import Counter, defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import PatternRule, fused_patterns, pattern_rule
from ptqflow.calibration.result import Statistics
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.gated import align_qparams
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Assignment, Precision
from ptqflow.core.quant_params import QuantParams, common_step
from ptqflow.core.ranges import Method, choose_range
from ptqflow.graph import edit, roles
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.activations import unary_function


def clipped_constant(value: ir.Value, statistics: Statistics) -> np.ndarray:
    """Return a constant's values. An attention mask is clipped to its range in `statistics`."""
    array, limits = np.asarray(edit.constant(value)), statistics.get(edit.name(value))
    return np.asarray(np.clip(array, limits.minimum, limits.maximum)) if limits else array


class ActivationFitter:
    """Fits the tensors of either the 8-bit or the 16-bit nodes. All other nodes count as float."""

    def __init__(
        self,
        assignment: Assignment,
        statistics: Statistics,
        settings: NodeSettings,
        precision: Precision,
    ) -> None:
        self._assignment, self._statistics, self._settings = assignment, statistics, settings
        self._graph, self._target, self._precision = settings.graph, settings.target, precision
        self._quantizers = settings.quantizers
        patterns = fused_patterns(self._graph, self._target.operators)
        self._fused = [match for match in patterns if self._is_integer(match.nodes[0])]
        # For each quantized tensor, the anchor of its group.
        self._anchors: dict[ir.Value, ir.Value] = {}
        # For each anchor, the nodes that read or write a tensor of its group.
        self._group_nodes: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._find_groups()
        self._options = {a: settings.options(*nodes) for a, nodes in self._group_nodes.items()}

    def fit(self, for_costs: bool = False) -> dict[str, QuantParams]:
        """Return the scale and zero point of each quantized tensor, by name.

        `for_costs` forces the method mse, so that quantize.method never changes the precisions.
        It also skips `_align_gates`, which is slow and whose gain the cost model cannot predict.
        """
        by_anchor = {anchor: self._fit_group(anchor, for_costs) for anchor in self._options}
        if by_anchor and not for_costs:
            self._align_gates(by_anchor)
        qparams = {value: by_anchor[anchor] for value, anchor in self._anchors.items()}
        qparams |= self._fit_constants()
        self._target.backend.adjust_activations(self._graph, qparams)
        return {edit.name(v): p for v, p in qparams.items() if not self._is_inside_kernel(v)}

    def _fit_group(self, anchor: ir.Value, for_costs: bool) -> QuantParams:
        options = self._options[anchor]
        if fixed := self._fixed_qparams(anchor, options):
            return fixed
        scheme = self._target.activation_scheme(options, self._precision)
        nodes = self._group_nodes[anchor]
        required = (self._quantizers[node].input_schemes.get(anchor) for node in nodes)
        scheme = next(filter(None, required), scheme)
        method: Method = "mse" if for_costs else options.method
        # The consumers say which errors matter: a sigmoid ignores the tails, a MaxPool needs peaks.
        observed, use = self._statistics[edit.name(anchor)], use_of(anchor, self._statistics)
        return scheme.fit(*choose_range(observed, method, scheme, options.percentile, use))

    def _align_gates(self, qparams: dict[ir.Value, QuantParams]) -> None:
        """Refit the input and output scales of each SiLU or hard-swish together, in place."""
        # Skip ranges for which the user chose another method, and 16-bit ones, which gain little.
        anchors = {
            value: anchor
            for value, anchor in self._anchors.items()
            if self._options[anchor].method == "mse" and qparams[anchor].scheme.bits == 8
        }
        group_sizes = Counter(anchors.values())
        for match in find_patterns(self._graph):
            if pattern_rule(match, self._target.operators) is not PatternRule.ALIGNED:
                continue
            x, gate, y = match.input, match.gate, match.output
            if gate is None or not match.is_only_consumer or group_sizes[x] != 1:
                continue
            gated, function = gate.outputs[0], unary_function(gate)
            if function and anchors.get(gated) is gated and y in anchors:
                qparams[x], qparams[anchors[y]] = align_qparams(
                    self._statistics[edit.name(x)],
                    function,
                    (qparams[x], qparams[gated], qparams[anchors[y]]),
                    use_of(x, self._statistics).clipping_weight,
                    output_is_free=group_sizes[y] == 1,
                )

    def _is_inside_kernel(self, value: ir.Value) -> bool:
        producer = value.producer()
        if producer is None or not self._quantizers[producer].output_is_fused:
            return False
        return all(map(self._is_integer, (producer, *value.consumers())))

    def _fit_constants(self) -> dict[ir.Value, QuantParams]:
        in_patterns = {node for match in self._fused for node in match.nodes}
        qparams = {}
        for node in self._graph:
            if not self._is_integer(node) or node in in_patterns:
                continue
            for value in self._quantizers[node].constants:
                options = self._settings.options(node)
                scheme = self._target.activation_scheme(options, self._precision)
                array = clipped_constant(value, self._statistics)
                # Elsewhere anchors and strides stay float. Here they must be stored exactly.
                step = common_step(array) if self._target.capabilities.integers_only else 0.0
                qparams[value] = scheme.fit(array.min(initial=0), array.max(initial=0), step)
        return qparams

    def _find_groups(self) -> None:
        inside_patterns = {node.outputs[0] for match in self._fused for node in match.nodes[:-1]}
        for node in self._graph:
            for value in self._quantized_values(node):
                if value in inside_patterns:
                    continue
                if value.producer() is node and self._quantizers[node].keeps_qparams:
                    self._anchors[value] = self._anchors[edit.operand(node)]
                elif value not in self._anchors:
                    is_fixed = self._fixed_qparams(value, self._settings.options(node))
                    self._anchors[value] = value if is_fixed else self._find_anchor(value)
                self._group_nodes[self._anchors[value]].append(node)

    def _find_anchor(self, value: ir.Value, is_clamped: bool = False) -> ir.Value:
        """Follow `value` downstream for as long as it is only clamped, moved or concatenated."""
        # A HardSigmoid may rely on its quantizer to clip to [0, 1], so its range cannot be shared.
        if edit.kind(value.producer()) == "HardSigmoid":
            return value

        def passes_on(consumer: ir.Node) -> bool:
            if not self._is_integer(consumer) or len(consumer.outputs) != 1:
                return False
            if consumer.op_type == "Concat":
                # If another input is negative, the shared quantizer could no longer act as a Relu.
                joined = edit.name(consumer.outputs[0])
                return not is_clamped or self._statistics[joined].minimum >= 0
            return roles.moves_values(consumer)

        while (consumer := edit.only_consumer(value)) and self._is_integer(consumer):
            if roles.clamp_bounds(consumer):
                is_clamped = True
            elif not passes_on(consumer):
                return value
            value = consumer.outputs[0]
        consumers = value.consumers()
        if value.is_graph_output() or not all(map(passes_on, consumers)):
            return value
        # Several branches can share an anchor if they meet again, as in spatial pyramid pooling.
        anchors = {self._find_anchor(n.outputs[0], is_clamped) for n in consumers}
        return anchors.pop() if len(anchors) == 1 else value

    def _quantized_values(self, node: ir.Node) -> list[ir.Value]:
        quantizers = self._quantizers[node]
        if self._is_integer(node):
            return [*quantizers.inputs, *quantizers.outputs]
        if self._assignment[edit.name(node)].precision == "integer16":
            return [edit.operand(node, index) for index in quantizers.inputs_8bit]
        return []

    def _fixed_qparams(self, value: ir.Value, options: QuantizeOptions) -> QuantParams | None:
        producer = value.producer()
        if producer is None or not self._is_integer(producer):
            return None
        scheme = self._target.activation_scheme(options, self._precision)
        return self._quantizers[producer].fixed_qparams(scheme)

    def _is_integer(self, node: ir.Node) -> bool:
        is_in_graph = node.graph is self._graph
        return is_in_graph and self._assignment[edit.name(node)].precision == self._precision
