"""What each precision of each node costs in time, error and size: the solver's problem."""

import functools
import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.schemes import activation_scheme, float_dtype, static_precisions
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Calibration, sizes_of
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import HALF, QUANTIZED, Precision
from ptqflow.core.quant_params import QuantParams
from ptqflow.core.sensitivity import Sensitivity
from ptqflow.core.time_table import TimeTable
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.decisions import upstream_of_lengths
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.assignment.bits import uses_block_kernels
from ptqflow.quantizer.assignment.constants import legal_precisions
from ptqflow.quantizer.assignment.layers import fallback_precisions
from ptqflow.quantizer.costs.size_budget import fitting_bits
from ptqflow.quantizer.costs.solver import Choice, Conversion, Cost, Problem, total
from ptqflow.quantizer.costs.timing import Timing
from ptqflow.quantizer.costs.weights import REFINED_SHARE, WeightCosts
from ptqflow.quantizer.fitting.activations import clipped_constant, fit_activations
from ptqflow.quantizer.masks.ranges import with_masks

# A model's whole float size is worth this share of its time.
SIZE_WEIGHT = 0.5
# What is left of the noise with 16-bit weights is only the chance of a changed length. It has this
# fixed cost, so that a higher weight on error does not spend bytes on it.
CHANGED_LENGTH_PENALTY = 4
# In a model too small to time, this share of the time stands in for a layer that is not integer.
# Any other such node counts half.
TINY_MODELS_LAYER = 0.08
# And this for the nodes of a rescale.
TINY_MODELS_RESCALE = 0.005
# An estimate: 16-bit numbers take two passes through an 8-bit unit, and twice the memory.
WIDE_TIME = 2
# Of the relative error of float16, in which such a chip computes its float nodes.
HALF_VARIANCE = 2.0**-21 / 12

# By the name of a layer or a tensor: how many times a rescale lowers its noise, and for a layer the
# cost of the rescale's nodes unless the layer is float.
Rescaled = Mapping[str, tuple[float, Cost]]
AS_IT_IS = 1.0, Cost()


class CostModel:
    """Grids are those of the placement with most integers, which any other differs little from."""

    def __init__(
        self, calibration: Calibration, target: Target, options: QuantizeOptions, table: TimeTable
    ) -> None:
        assert calibration.sensitivities is not None
        self._graph = calibration.model.graph
        self._statistics = with_masks(self._graph, calibration.statistics, target)
        self._sensitivities, self._target = calibration.sensitivities, target
        self._node_settings = NodeSettings(self._graph, options)
        # Who asks for weights only wants to save memory, and not just disk.
        self._unpacks = target.capabilities.unpacks_weights and options.mode in ("auto", "static")
        self._halves = (
            float_dtype(target, options) == target.capabilities.sensitive_dtype != "float32"
        )
        self.size = sizes_of(self._statistics)
        self.timing = Timing(table, self.size)
        self.preferred = assign(calibration.model, target, options, self._statistics)
        self._tensor_qparams = fit_activations(
            self._graph,
            self.preferred,
            self._statistics,
            target,
            self._node_settings,
            for_costs=True,
        )
        self._layers = {layer.node: layer for layer in layers_of(self._graph)}
        self.layer_names = list(map(edit.name, self._layers))
        self._fused = {n: m for m in fused_patterns(self._graph, target.operators) for n in m.nodes}
        self.quantizers = target.backend.quantizers(self._graph)
        # A layer's bias and the clamp that its grid does go with it, and a fused pattern is one.
        self.leaders = self._find_leaders()
        self.weights = WeightCosts(calibration, target, self._node_settings)
        self.bits = self.weights.usual_bits | fitting_bits(calibration.model, self.weights, options)
        self._in_blocks = uses_block_kernels(self._graph, target, options)
        # These may take 16-bit weights, where 8 would change a length and floats are too large.
        self._fine = upstream_of_lengths(self._graph) if self._unpacks else set()
        self._constants = {
            node: legal
            for node, own in self.weights.constants.items()
            if node not in self.leaders
            and self.preferred[edit.name(node)].precision not in HALF
            and edit.name(node) not in self._node_settings.ruled_out()
            and (legal := legal_precisions(own, target, self._node_settings))
        }
        self._weight_noise = functools.cache(self._measure_weight_noise)
        # Each choice of rescales is a problem of its own, with mostly the same costs.
        self._grid_noise = functools.cache(self._measure_grid_noise)
        self._node_cost = functools.cache(self._cost_of)

    @functools.cached_property
    def float_time(self) -> float:
        return self.timing.total(self._graph, lambda _: "float")

    def problem(self, rescaled: Rescaled) -> Problem:
        members: dict[ir.Node, list[ir.Node]] = {}
        for node, leader in self.leaders.items():
            members.setdefault(leader, []).append(node)
        recurrent = [edit.name(node) for node in self._constants if node.op_type in RECURRENT]
        problem = Problem([*self.layer_names, *recurrent] or list(map(edit.name, self._constants)))
        for leader, nodes in members.items():
            effects = [(node, rescaled.get(edit.name(node), AS_IT_IS)) for node in nodes]
            problem.options[edit.name(leader)] = {
                precision: total(
                    self._node_cost(node, precision, effect) for node, effect in effects
                )
                for precision in self._legal(leader)
            }
        for node, legal in self._constants.items():
            problem.options[edit.name(node)] = {p: self._constants_cost(node, p) for p in legal}
        others = (n for n in self._graph if n not in self.leaders and n not in self._constants)
        problem.rest = Cost(sum(self.timing.node(node, False) for node in others))
        for value in edit.values_of(self._graph).values():
            self._add_conversions(problem, value, rescaled)
        self._prefer_integers(problem)
        return problem

    def unpacking_gain(self, choice: Choice) -> float:
        """The time that is saved in each run, if weights-only layers are unpacked on loading."""
        layers = (x for x in self._layers.values() if choice[x.name] == "weights" and self._unpacks)
        return sum(self.timing.layer(x, "weights") - self.timing.layer(x, "float") for x in layers)

    def refinement_gain(self, choice: Choice, rescaled: Rescaled) -> float:
        """The weights' noise that the costs count on refinement to take away."""
        left = 0.0
        for node, layer in self._layers.items():
            if (precision := choice[layer.name]) in QUANTIZED and precision != "weights16":
                gain = 1.0 if precision == "weights" else rescaled.get(layer.name, AS_IT_IS)[0]
                left += self._weight_noise(node, precision) / gain
        return left * (1 / REFINED_SHARE - 1)

    def wide_share(self, choice: Choice) -> float:
        """Of the layers' multiply-adds, those that are not static in 8 bits."""
        work = {x.name: self.size(x.output) * x.fan_in for x in self._layers.values()}
        return sum(n for name, n in work.items() if choice[name] != "integer") / (
            sum(work.values()) or 1
        )

    def rounding_noise(self, value: ir.Value) -> float:
        return self._grid_noise(self._sensitivities.activations.get(edit.name(value)), value)

    def input_and_weight_noise(self, node: ir.Node) -> float:
        """Of a layer, in the finest precision that rounds its input."""
        layer, noises = self._layers[node], []
        for precision in {"integer", "dynamic"}.intersection(self._legal(node)):
            noises.append(self._node_cost(node, cast(Precision, precision), AS_IT_IS).noise)
            if precision == "integer":
                noises[-1] += self._grid_noise(self._of_input(layer), layer.input)
        return min(noises, default=0.0)

    def _find_leaders(self) -> dict[ir.Node, ir.Node]:
        leaders = {layer.bias_add: node for node, layer in self._layers.items() if layer.bias_add}
        for node in self._graph:
            if node in self._layers:
                leaders[node] = node
            elif node not in leaders and self.preferred[edit.name(node)].precision == "integer":
                source = edit.operand(node)
                producer = source.producer()
                fuses = roles.clamp_bounds(node) and edit.only_consumer(source) is node
                own = self._fused[node].nodes[0] if node in self._fused else node
                own = self.quantizers[node].fused_into or own
                leaders[node] = leaders[producer] if fuses and producer in leaders else own
        return {node: leaders[node] for node in self._graph if node in leaders}

    def _legal(self, node: ir.Node) -> list[Precision]:
        preferred = self.preferred[edit.name(node)].precision
        if layer := self._layers.get(node):
            preferred = "float" if preferred in HALF else preferred
            legal = [
                preferred,
                *fallback_precisions(layer, preferred, self._target, self._node_settings),
            ]
            is_fine = node in self._fine and legal[-2:] == ["weights", "float"]
            return [*legal[:-1], "weights16", "float"] if is_fine else legal
        static = static_precisions(self._target, self._node_settings.options(node))
        # Such a chip's floats have 16 bits too, so a user's 8-bit type rules out both.
        if self._node_settings.is_fixed(node) or (
            self._target.capabilities.int16_dtype and len(static) == 1
        ):
            return ["integer"]
        return [*static, "float"]

    def _cost_of(self, node: ir.Node, precision: Precision, rescale: tuple[float, Cost]) -> Cost:
        layer, leader = self._layers.get(node), self._layers.get(self.leaders[node])
        if precision == "integer16":
            narrow = self._node_cost(node, "integer", rescale)
            return Cost(WIDE_TIME * narrow.time, self._wide_noise(node), narrow.penalty)
        if precision == "float" and self._target.capabilities.int16_dtype and layer is None:
            # The solver sees no conversion between 16 bits and floats, so the node pays for it.
            values = (*roles.data_inputs(node), *node.outputs)
            conversions = Cost(sum(map(self.timing.quantizing, values)))
            results = (self._sensitivities.activations.get(edit.name(v)) for v in values)
            noise = sum(result.of_relative_error(HALF_VARIANCE) for result in results if result)
            return Cost(self._node_cost(node, "integer16", rescale).time, noise) + conversions
        if layer is None:
            is_integer, is_bias = precision == "integer", leader and leader.bias_add is node
            is_inside = node in self._fused and node is not self._fused[node].nodes[0]
            is_inside |= is_integer and self.quantizers[node].fused_into is not None
            time = 0 if is_bias or is_inside else self.timing.node(node, is_integer)
            return Cost(time, self._constant_noise(node) if is_integer else 0)
        if precision not in QUANTIZED:
            halved = WIDE_TIME * self.timing.layer(layer, "integer") if self._halves else math.inf
            return Cost(min(self.timing.layer(layer, "float"), halved))
        if precision == "weights16":
            chance = CHANGED_LENGTH_PENALTY * self._weight_noise(node, precision)
            return Cost(self.timing.layer(layer, "float"), penalty=chance)
        running: str = precision
        if precision == "weights" and self._in_blocks and not layer.is_conv and layer.is_plain:
            running = "blocks"
        elif precision == "weights" and self._unpacks:
            running = "float"
        cost = Cost(self.timing.layer(layer, running), self._weight_noise(node, precision))
        if precision == "dynamic" and (sensitivity := self._of_input(layer)):
            cost += Cost(noise=sensitivity.dynamic_noise)
        gain, nodes = rescale if precision != "weights" else AS_IT_IS
        return Cost(cost.time, cost.noise / gain) + nodes

    def _constants_cost(self, node: ir.Node, precision: Precision) -> Cost:
        cost = Cost(self.timing.node(node, precision == "dynamic"))
        if precision == "float":
            return cost
        # An LSTM's kernel rounds its input, and its state in each step.
        rounded = (edit.operand(node), *node.outputs) if precision == "dynamic" else ()
        found = (self._sensitivities.activations.get(edit.name(value)) for value in rounded)
        noise = self.weights.noise(node, precision, self.bits.get(edit.name(node)))
        return cost + Cost(noise=noise + sum(s.dynamic_noise for s in found if s))

    def _add_conversions(self, problem: Problem, value: ir.Value, rescaled: Rescaled) -> None:
        """The costs of rounding a tensor, and of converting it between floats and codes."""
        qparams, producer = self._tensor_qparams.get(edit.name(value)), value.producer()
        if qparams is None:
            return

        def leader(node: ir.Node | None) -> str | None:
            name = edit.name(self.leaders[node]) if node in self.leaders else ""
            return name if "integer" in problem.options.get(name, ()) else None

        source = leader(producer) if producer and self.quantizers[producer].outputs else None
        consumers = [n for n in value.consumers() if edit.kind(n) not in roles.SHAPE_OPERATORS]
        integer_consumers = {
            name: node
            for node in consumers
            if (name := leader(node)) and value in self.quantizers[node].inputs
        }
        if source in integer_consumers:
            return
        # Only a rescale through a gate stays on codes. The others put a float node in between.
        is_cut = edit.name(value) not in rescaled and not rescaled.keys().isdisjoint(
            integer_consumers
        )
        whole = self.rounding_noise(value) / rescaled.get(edit.name(value), AS_IT_IS)[0]
        if source:
            if producer and self.quantizers[producer].output_is_skipped:
                problem.conversions.append(
                    Conversion(Cost(noise=whole), (source,), (*integer_consumers,))
                )
            elif self._rounds(value, qparams):
                problem.options[source]["integer"] += Cost(noise=whole)
            is_always = value.is_graph_output() or len(integer_consumers) < len(set(consumers))
            others = () if is_always or is_cut else tuple(integer_consumers)
            problem.conversions.append(
                Conversion(Cost(self.timing.dequantizing(value)), (source,), others)
            )
            for node in consumers:
                own = tuple(name for name, other in integer_consumers.items() if other is node)
                cost = Cost(self.timing.dequantizing_for(value, node))
                problem.conversions.append(Conversion(cost, (source,), own))
        coded = (source,) if source and not is_cut else ()
        problem.conversions.append(
            Conversion(Cost(self.timing.quantizing(value)), tuple(integer_consumers), coded)
        )
        for name, node in integer_consumers.items():
            noise = whole / len(integer_consumers)
            if layer := self._layers.get(node):
                noise = self._grid_noise(self._of_input(layer), value)
                noise /= rescaled.get(name, AS_IT_IS)[0]
            if value not in (node.inputs[index] for index in self.quantizers[node].inputs_8bit):
                problem.conversions.append(Conversion(Cost(noise=noise), (name,), coded))
                continue
            # It is read in 8 bits in any case, so a wider source gains nothing.
            problem.rest += Cost(noise=noise)
            if source:
                problem.options[source]["integer"] -= Cost(
                    noise=noise * self._rounds(value, qparams)
                )

    def _rounds(self, value: ir.Value, qparams: QuantParams) -> bool:
        """Not if its producer only moves or joins values that are on this very grid."""
        node = self.leaders[edit.producer(value)]
        if node.op_type == "Concat":
            return any(
                self._tensor_qparams.get(edit.name(part)) is not qparams
                for part in node.inputs
                if part
            )
        return not (roles.moves_values(node) and self.quantizers[node].keeps_qparams)

    def _wide_noise(self, node: ir.Node) -> float:
        """Of its weights, of its result, and of the inputs that no integer node has rounded."""
        scheme = activation_scheme(self._target, self._node_settings.general, "integer16")
        fresh = [v for v in roles.data_inputs(node) if v.producer() not in self.leaders]
        noise = self._weight_noise(node, "integer16") if node in self._layers else 0.0
        for value in (*fresh, *(() if roles.moves_values(node) else node.outputs)):
            if (name := edit.name(value)) in self._tensor_qparams:
                qparams = scheme.fit(self._statistics[name].minimum, self._statistics[name].maximum)
                noise += self._noise(self._sensitivities.activations.get(name), value, qparams)
        return noise

    def _prefer_integers(self, problem: Problem) -> None:
        """Cost the size of float weights, and keep a model integer that is too small to time."""
        counts, weights = self.weights.counts, sum(self.weights.counts.values())
        sizes = {edit.name(node): count / weights for node, count in counts.items()}
        for name, legal in problem.options.items():
            leaving = problem.smallness * TINY_MODELS_LAYER / (1 if name in sizes else 2)
            leaving *= name in self.layer_names or not legal.keys().isdisjoint(
                ("integer", "dynamic")
            )
            for precision in legal.keys() - {"integer", "dynamic"}:
                is_half = precision == "weights16" or (self._halves and precision not in QUANTIZED)
                extra_bytes = 1 if is_half else 0 if precision in QUANTIZED else 3
                size = sizes.get(name, 0) * extra_bytes / 4
                distance = 1 / 2 if precision == "integer16" else 1
                legal[precision] += Cost(penalty=SIZE_WEIGHT * size + distance * leaving)

    def _of_input(self, layer: Layer) -> Sensitivity | None:
        whole = self._sensitivities.activations.get(edit.name(layer.input))
        is_shared = edit.only_consumer(layer.input) is None
        return self._sensitivities.inputs.get(layer.name) if is_shared else whole

    def _measure_grid_noise(self, sensitivity: Sensitivity | None, value: ir.Value) -> float:
        qparams = self._tensor_qparams.get(edit.name(value))
        return self._noise(sensitivity, value, qparams) if qparams else 0.0

    def _noise(
        self, sensitivity: Sensitivity | None, value: ir.Value, qparams: QuantParams
    ) -> float:
        seen = self._statistics[edit.name(value)]
        if sensitivity is None or (seen.is_discrete and not qparams.scheme.symmetric):
            return 0.0
        return sensitivity.noise(qparams, seen.minimum, seen.maximum)

    def _constant_noise(self, node: ir.Node) -> float:
        """Of the constants that the target rounds, through the node's result."""
        result, noise = self._sensitivities.activations.get(edit.name(node.outputs[0])), 0.0
        for value in roles.data_constants(node):
            array = clipped_constant(value, self._statistics)
            if result and (qparams := self._tensor_qparams.get(edit.name(value))) and array.size:
                error = qparams.fake_quantize(array).astype(np.float64) - array
                if node.op_type in ("Mul", "Div"):
                    relative = np.divide(error, array, out=np.zeros_like(error), where=array != 0)
                    noise += result.of_relative_error(float(np.square(relative).mean()))
                else:
                    noise += float(result.power.sum() * np.square(error).mean())
        return noise

    def _measure_weight_noise(self, node: ir.Node, precision: Precision) -> float:
        layer = self._layers[node]
        input_qparams = (
            self._tensor_qparams.get(edit.name(layer.input)) if precision == "integer" else None
        )
        return self.weights.noise(node, precision, self.bits.get(layer.name), input_qparams)
