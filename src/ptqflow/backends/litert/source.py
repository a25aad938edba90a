"""Read a Q/DQ model as the writer needs it: as a float graph, with each tensor's grid and shape."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert.tensors import Grid, Shape, Tensor, constant
from ptqflow.backends.litert.views import View
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit, roles
from ptqflow.graph.signature import port_of
from ptqflow.runtime.session import Session
from ptqflow.transforms.fold_constants import RANDOM_PREFIXES

INT8 = Scheme("int8", symmetric=False)
# A uint8 input becomes int8 exactly, by taking 128 from each pixel.
PIXELS = INT8.fit(0, 255)


class UnwritableError(Exception):
    """A node cannot be written. The message completes its operator's name, as in "with 3 axes"."""


def fixed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes that compute from shapes and constants alone. The file holds their results."""
    fixed: set[ir.Node] = set()
    for node in graph:
        is_known = all(v.is_initializer() or v.producer() in fixed for v in edit.reads(node))
        is_random = node.op_type.startswith(RANDOM_PREFIXES)
        if edit.kind(node) in roles.SHAPE_OPERATORS or (is_known and not is_random):
            fixed.add(node)
    return fixed


def pixel_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes that move a uint8 input, and the Casts that then make it float."""
    nodes, pixels = set(), {value for value in graph.inputs if value.dtype == ir.DataType.UINT8}
    for node in graph:
        is_cast = edit.kind(node) == "Cast" and edit.attribute(node, "to") == ir.DataType.FLOAT
        if (is_cast or roles.moves_values(node)) and node.inputs[0] in pixels:
            nodes.add(node)
            pixels.update(() if is_cast else node.outputs)
    return nodes


def zeros_for(graph: ir.Graph, shapes: dict[str, Shape]) -> dict[str, np.ndarray]:
    ports = map(port_of, graph.inputs)
    return {port.name: np.zeros(shapes[port.name], port.dtype) for port in ports}


class Source:
    def __init__(self, model: ir.Model, input_shapes: dict[str, Shape]) -> None:
        self.model, self.grids = model.clone(), dict[ir.Value, QuantParams]()
        self._remove_quantizers()
        graph = self.model.graph
        self.fixed, self.on_pixels = fixed_nodes(graph), pixel_nodes(graph)
        if self.grids:
            self.grids |= {v: PIXELS for v in graph.inputs if v.dtype == ir.DataType.UINT8}
        self._arrays = self._trace(input_shapes)
        # The tensors that have been written so far.
        self.views: dict[ir.Value, View] = {}

    def shape(self, value: ir.Value) -> Shape:
        array = edit.constant(value)
        return np.shape(self._arrays[edit.name(value)] if array is None else array)

    def is_float(self, value: ir.Value) -> bool:
        return getattr(self._arrays[edit.name(value)], "dtype", None) == np.float32

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        """Return the values of a tensor that is the same in every run, and None for any other."""
        if value is None or value.producer() not in self.fixed:
            return edit.constant(value)
        array = self._arrays[edit.name(value)]
        return self.grids[value].fake_quantize(array) if value in self.grids else array

    def setting(self, node: ir.Node, index: int, key: str = "") -> np.ndarray | None:
        """Return an optional input, such as axes, that older opsets have as the attribute `key`."""
        if key in node.attributes:
            return np.array(edit.attribute(node, key))
        if (array := self.array(value := edit.optional(node, index))) is None and value is not None:
            raise UnwritableError(f"whose input {index} is not constant")
        return array

    def input(self, node: ir.Node, index: int = 0) -> View:
        return self.view(edit.operand(node, index))

    def view(self, value: ir.Value) -> View:
        if (array := self.array(value)) is not None:
            tensor = constant(array, self.grids.get(value))
            return View(tensor, tensor.shape, tuple(range(array.ndim)))
        return self.views[value]

    def grid(self, node: ir.Node) -> Grid:
        """Return the grid of a node's result, or of the bias Add or Relu that it is fused with."""
        value = node.outputs[0]
        while value not in self.grids and (consumer := edit.only_consumer(value)):
            value = consumer.outputs[0]
        return self.grids.get(value)

    def result(self, node: ir.Node, tensor: Tensor, order: Shape) -> View:
        return View(tensor, self.shape(node.outputs[0]), order)

    def _remove_quantizers(self) -> None:
        editor = edit.Editor(self.model)
        for node in [node for node in self.model.graph if node.op_type == "DequantizeLinear"]:
            scale = np.asarray(edit.constant(node.inputs[1]))
            zero_point = edit.scalar(edit.optional(node, 2)) or 0
            grid = QuantParams(INT8, scale, np.array(zero_point, np.int8))
            if (qvalues := edit.constant(stored := edit.operand(node))) is None:
                value = edit.operand(quantizer := edit.producer(stored))
                editor.bypass(node, value)
                editor.bypass(quantizer, value)
            else:
                shape = [1] * qvalues.ndim
                if scale.size > 1:
                    shape[edit.attribute(node, "axis", 1)] = -1
                array = replace(grid, scale=scale.reshape(shape)).dequantize(qvalues)
                editor.bypass(node, value := editor.constant(edit.name(stored), array))
            self.grids[value] = grid

    def _trace(self, input_shapes: dict[str, Shape]) -> dict[str, np.ndarray]:
        """Run the model once on zeros. That gives every shape, also where inference cannot."""
        tapped = self.model.clone()
        values = edit.values_of(tapped.graph)
        feed = zeros_for(tapped.graph, input_shapes)
        tapped.graph.outputs.clear()
        tapped.graph.outputs.extend(value for value in values.values() if value.producer())
        return {**feed, **Session(tapped, optimize=False, is_tapped=True).run(feed)}
