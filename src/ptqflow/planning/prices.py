"""What each precision of each node costs in time, error and size: the solver's problem."""

import functools
import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Calibration, sizes_of
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.numerics.grid import Grid
from ptqflow.numerics.ranges import is_discrete
from ptqflow.numerics.sensitivity import Sensitivity
from ptqflow.numerics.times import TimeTable
from ptqflow.planning.fit import weight_fitter
from ptqflow.planning.grids import fit_grids
from ptqflow.planning.layer_rules import alternatives
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.placement import place
from ptqflow.planning.plan import Precision
from ptqflow.planning.selection import Selection
from ptqflow.planning.solver import NEGLIGIBLE_TIME, Border, Price, Problem, total
from ptqflow.planning.target import Target
from ptqflow.planning.timing import Timing

# What refinement leaves of the noise of weights rounded to the nearest code.
REFINED_SHARE = 0.5
# A model's whole float size is worth this share of its time.
SIZE_WEIGHT = 0.5
# A row's mean error is taken from about this many of its weights.
COLUMNS = 64

# By the name of a layer or a tensor: how many times a rescale lowers its noise, and for a layer the
# time that the rescale adds unless the layer is float.
Rescaled = Mapping[str, tuple[float, float]]


class Prices:
    """Grids are those of the placement with most integers, which any other differs little from."""

    def __init__(
        self, calibration: Calibration, target: Target, options: QuantizeOptions, table: TimeTable
    ) -> None:
        assert calibration.sensitivities is not None
        self._graph, self._statistics = calibration.model.graph, calibration.statistics
        self._sensitivities, self._target = calibration.sensitivities, target
        self._selection = Selection(self._graph, options)
        self.size = sizes_of(self._statistics)
        self.timing = Timing(table, self.size)
        self.preferred = place(calibration.model, target, options, self._statistics)
        self._grids = fit_grids(
            self._graph, self.preferred, self._statistics, target, self._selection
        )
        self._layers = {layer.node: layer for layer in layers_of(self._graph)}
        self.layer_names = list(map(edit.name, self._layers))
        # A layer's bias and the clamp that its grid does go with it.
        self.leaders = self._find_leaders()
        self._weight_noise = functools.cache(self._measure_weight_noise)

    @property
    def float_time(self) -> float:
        return self.timing.total(self._graph, lambda _: "float")

    def problem(self, rescaled: Rescaled) -> Problem:
        members: dict[ir.Node, list[ir.Node]] = {}
        for node, leader in self.leaders.items():
            members.setdefault(leader, []).append(node)
        problem = Problem(self.layer_names)
        for leader, nodes in members.items():
            problem.options[edit.name(leader)] = {
                precision: total(self._own_price(node, precision, rescaled) for node in nodes)
                for precision in self._legal(leader)
            }
        others = (node for node in self._graph if node not in self.leaders)
        problem.rest = Price(sum(self.timing.node(node, False) for node in others))
        for value in edit.values_of(self._graph).values():
            self._add_borders(problem, value, rescaled)
        self._prefer_integers(problem)
        return problem

    def rounding_noise(self, value: ir.Value) -> float:
        grid = self._grids.get(name := edit.name(value))
        return self._noise(self._sensitivities.activations.get(name), value, grid) if grid else 0.0

    def input_and_weight_noise(self, node: ir.Node) -> float:
        """Of a layer, in the finest precision that rounds its input."""
        layer, noises = self._layers[node], []
        for precision in {"integer", "dynamic"}.intersection(self._legal(node)):
            noises.append(self._own_price(node, cast(Precision, precision), {}).noise)
            if precision == "integer":
                grid = self._grids[edit.name(layer.input)]
                noises[-1] += self._noise(self._of_input(layer), layer.input, grid)
        return min(noises, default=0.0)

    def _find_leaders(self) -> dict[ir.Node, ir.Node]:
        leaders = {layer.bias_add: node for node, layer in self._layers.items() if layer.bias_add}
        for node in self._graph:
            if node in self._layers:
                leaders[node] = node
            elif node not in leaders and self.preferred[edit.name(node)].precision == "integer":
                source = edit.activations(node)[0]
                producer = source.producer()
                fuses = roles.clamp_bounds(node) and edit.only_reader(source) is node
                leaders[node] = leaders[producer] if fuses and producer in leaders else node
        return {node: leaders[node] for node in self._graph if node in leaders}

    def _legal(self, node: ir.Node) -> list[Precision]:
        preferred = self.preferred[edit.name(node)].precision
        if layer := self._layers.get(node):
            return [preferred, *alternatives(layer, preferred, self._target, self._selection)]
        return ["integer"] if self._selection.is_fixed(node) else ["integer", "float"]

    def _own_price(self, node: ir.Node, precision: Precision, rescaled: Rescaled) -> Price:
        layer, leader = self._layers.get(node), self._layers.get(self.leaders[node])
        if layer is None:
            is_integer, is_bias = precision == "integer", leader and leader.bias_add is node
            time = 0 if is_bias else self.timing.node(node, is_integer)
            return Price(time, self._constant_noise(node) if is_integer else 0)
        if precision not in ("integer", "dynamic", "weights"):
            return Price(self.timing.layer(layer, "float"))
        price = Price(self.timing.layer(layer, precision), self._weight_noise(node, precision))
        if precision == "dynamic" and (sensitivity := self._of_input(layer)):
            price += Price(noise=sensitivity.dynamic_noise)
        gain, time = rescaled.get(layer.name, (1, 0)) if precision != "weights" else (1, 0)
        return Price(price.time + time, price.noise / gain)

    def _add_borders(self, problem: Problem, value: ir.Value, rescaled: Rescaled) -> None:
        """The prices of rounding a tensor, and of converting it between floats and codes."""
        grid, producer = self._grids.get(edit.name(value)), value.producer()
        if grid is None:
            return

        def leader(node: ir.Node | None) -> str | None:
            name = edit.name(self.leaders[node]) if node in self.leaders else ""
            return name if "integer" in problem.options.get(name, ()) else None

        source = leader(producer) if producer and self._target.gives_codes(producer) else None
        consumers = [n for n in value.consumers() if edit.kind(n) not in roles.MEASURING]
        readers = {
            name: node
            for node in consumers
            if (name := leader(node)) and value in self._target.coded_inputs(node)
        }
        if source in readers:
            return
        whole = self.rounding_noise(value) / rescaled.get(edit.name(value), (1, 0))[0]
        if source:
            # Values that are only moved or joined were rounded upstream, on the same grid.
            head = self.leaders[edit.producer(value)]
            if not (roles.moves_values(head) or head.op_type == "Concat"):
                problem.options[source]["integer"] += Price(noise=whole)
            is_always = value.is_graph_output() or len(readers) < len(set(consumers))
            others = () if is_always else tuple(readers)
            problem.borders.append(
                Border(Price(self.timing.dequantizing(value)), (source,), others)
            )
        coded = (source,) if source else ()
        problem.borders.append(Border(Price(self.timing.quantizing(value)), tuple(readers), coded))
        for name, node in readers.items():
            noise = whole / len(readers)
            if layer := self._layers.get(node):
                noise = self._noise(self._of_input(layer), value, grid)
                noise /= rescaled.get(name, (1, 0))[0]
            problem.borders.append(Border(Price(noise=noise), (name,), coded))

    def _prefer_integers(self, problem: Problem) -> None:
        """Price the size of float weights, and keep a model integer that is too small to time."""
        weights = sum(math.prod(layer.shape) for layer in self._layers.values())
        times = {x.name: self.timing.layer(x, "float") for x in self._layers.values()}
        sizes = {x.name: math.prod(x.shape) / weights for x in self._layers.values()}
        smallness, layer_time = NEGLIGIBLE_TIME / problem.usual_time(), sum(times.values())
        for name, legal in problem.options.items():
            share = times[name] / layer_time if name in times else 1 / len(problem.options)
            for precision in legal.keys() - {"integer", "dynamic"}:
                size = sizes.get(name, 0) * (precision != "weights") * 3 / 4
                legal[precision] += Price(penalty=SIZE_WEIGHT * size + smallness * share)

    def _of_input(self, layer: Layer) -> Sensitivity | None:
        whole = self._sensitivities.activations.get(edit.name(layer.input))
        is_shared = edit.only_reader(layer.input) is None
        return self._sensitivities.inputs.get(layer.name) if is_shared else whole

    def _noise(self, sensitivity: Sensitivity | None, value: ir.Value, grid: Grid) -> float:
        seen = self._statistics[edit.name(value)]
        if sensitivity is None or (is_discrete(seen) and not grid.scheme.symmetric):
            return 0.0
        return sensitivity.noise(grid, seen.minimum, seen.maximum)

    def _constant_noise(self, node: ir.Node) -> float:
        """Of the constants that the target rounds, through the node's result."""
        result, noise = self._sensitivities.activations.get(edit.name(node.outputs[0])), 0.0
        for value in node.inputs if result else ():
            array, grid = edit.constant(value), self._grids.get(edit.name(value)) if value else None
            if result and array is not None and grid is not None and array.size:
                error = grid.snap(array).astype(np.float64) - array
                if node.op_type == "Mul":
                    relative = np.divide(error, array, out=np.zeros_like(error), where=array != 0)
                    noise += result.of_relative_error(float(np.square(relative).mean()))
                else:
                    noise += float(result.power.sum() * np.square(error).mean())
        return noise

    def _measure_weight_noise(self, node: ir.Node, precision: Precision) -> float:
        layer = self._layers[node]
        if (sensitivity := self._sensitivities.weights.get(layer.name)) is None:
            return 0.0
        input_grid = self._grids[edit.name(layer.input)] if precision == "integer" else None
        options, matrix = self._selection.options(node), layer.matrix()
        grid = weight_fitter(layer, precision, input_grid, self._target, options)(matrix, None)
        # An odd stride, so that it meets every position of a kernel.
        columns = slice(None, None, layer.fan_in // COLUMNS | 1)
        some, spread = matrix[..., columns], grid.spread(columns)
        variances = np.square(spread.snap(some) - some, dtype=np.float64).mean(2).reshape(-1)
        return REFINED_SHARE * float(sensitivity @ variances)
