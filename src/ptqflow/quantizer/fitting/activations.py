"""Choose a scale and zero point for each tensor that an integer node reads or writes."""

from collections import Counter, defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import PatternRule, fused_patterns, pattern_rule
from ptqflow.backends.schemes import activation_scheme
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.gated import align_qparams
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Assignment, Precision
from ptqflow.core.quant_params import QuantParams
from ptqflow.core.ranges import Method, choose_range
from ptqflow.graph import edit
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.activations import unary_function
from ptqflow.quantizer.fitting.sharing import find_anchor


def fit_activations(
    graph: ir.Graph,
    assignment: Assignment,
    statistics: Statistics,
    target: Target,
    settings: NodeSettings,
    precision: Precision = "integer",
    for_costs: bool = False,
) -> dict[str, QuantParams]:
    """Fit the tensors of one static precision. Nodes of the other width count as float.

    With `for_costs`, all ranges minimize the error, so that a sweep over range methods does not
    change precisions too. Aligning gates is skipped then: it is slow, and costs cannot see it.
    """
    if precision == "integer16" and target.capabilities.int16_dtype is None:
        return {}
    fitter = _ActivationFitter(graph, assignment, statistics, target, settings, precision)
    by_anchor = {anchor: fitter.fit(anchor, for_costs) for anchor in fitter.group_options}
    if not for_costs:
        fitter.align_gates(by_anchor)
    qparams = {
        value: by_anchor[anchor]
        for value, anchor in fitter.anchors.items()
        if not fitter.is_inside_kernel(value)
    }
    return {edit.name(value): p for value, p in (qparams | fitter.fit_constants()).items()}


def clipped_constant(value: ir.Value, statistics: Statistics) -> np.ndarray:
    """Return a constant's values. A mask is clipped to the finite range that it was given."""
    array, limits = np.asarray(edit.constant(value)), statistics.get(edit.name(value))
    return np.asarray(np.clip(array, limits.minimum, limits.maximum)) if limits else array


class _ActivationFitter:
    def __init__(
        self,
        graph: ir.Graph,
        assignment: Assignment,
        statistics: Statistics,
        target: Target,
        settings: NodeSettings,
        precision: Precision,
    ) -> None:
        self._graph, self._assignment, self._statistics = graph, assignment, statistics
        self._target, self._settings, self._precision = target, settings, precision
        self._quantizers = target.backend.quantizers(graph)
        patterns = fused_patterns(graph, target.operators)
        self._fused = [match for match in patterns if self._is_integer(match.nodes[0])]
        # For each quantized tensor, the anchor of its group (see sharing.py).
        self.anchors: dict[ir.Value, ir.Value] = {}
        # For each anchor, the nodes that read or write a tensor of its group.
        self._group_nodes: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._find_groups()
        self.group_options = {a: settings.options(*nodes) for a, nodes in self._group_nodes.items()}

    def fit(self, anchor: ir.Value, for_costs: bool) -> QuantParams:
        options = self.group_options[anchor]
        if fixed := self._fixed_qparams(anchor, options):
            return fixed
        scheme = activation_scheme(self._target, options, self._precision)
        required = (
            self._quantizers[n].input_schemes.get(anchor) for n in self._group_nodes[anchor]
        )
        scheme = next(filter(None, required), scheme)
        method: Method = "mse" if for_costs else options.method
        # The consumers say which errors matter: a sigmoid ignores the tails, a MaxPool needs peaks.
        observed, use = self._statistics[edit.name(anchor)], use_of(anchor, self._statistics)
        return scheme.fit(*choose_range(observed, method, scheme, options.percentile, use))

    def align_gates(self, qparams: dict[ir.Value, QuantParams]) -> None:
        """Refit the input and the output of each x * gate(x) together, in place."""
        # Other methods are the user's choice of range, and 16 bits have little to gain.
        anchors = {
            value: anchor
            for value, anchor in self.anchors.items()
            if self.group_options[anchor].method == "mse" and qparams[anchor].scheme.bits == 8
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

    def is_inside_kernel(self, value: ir.Value) -> bool:
        producer = value.producer()
        if producer is None or not self._quantizers[producer].output_is_fused:
            return False
        return all(map(self._is_integer, (producer, *value.consumers())))

    def fit_constants(self) -> dict[ir.Value, QuantParams]:
        in_patterns = {node for match in self._fused for node in match.nodes}
        qparams = {}
        for node in self._graph:
            if not self._is_integer(node) or node in in_patterns:
                continue
            for value in self._quantizers[node].constants:
                options = self._settings.options(node)
                scheme = activation_scheme(self._target, options, self._precision)
                array = clipped_constant(value, self._statistics)
                qparams[value] = scheme.fit(array.min(initial=0), array.max(initial=0))
        return qparams

    def _find_groups(self) -> None:
        inside_patterns = {node.outputs[0] for match in self._fused for node in match.nodes[:-1]}
        for node in self._graph:
            for value in self._quantized_values(node):
                if value in inside_patterns:
                    continue
                if value.producer() is node and self._quantizers[node].keeps_qparams:
                    self.anchors[value] = self.anchors[edit.operand(node)]
                elif value not in self.anchors:
                    self.anchors[value] = self._anchor_of(value, node)
                self._group_nodes[self.anchors[value]].append(node)

    def _anchor_of(self, value: ir.Value, node: ir.Node) -> ir.Value:
        if self._fixed_qparams(value, self._settings.options(node)):
            return value
        return find_anchor(value, self._is_integer, self._statistics)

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
        scheme = activation_scheme(self._target, options, self._precision)
        return self._quantizers[producer].fixed_qparams(scheme)

    def _is_integer(self, node: ir.Node) -> bool:
        is_in_graph = node.graph is self._graph
        return is_in_graph and self._assignment[edit.name(node)].precision == self._precision
