"""What 8-bit codes for its large constants do to a node's results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.extract import single_node_model
from ptqflow.runtime.draws import is_draw
from ptqflow.runtime.session import Session

BYTES = Scheme("int8", symmetric=True, reach=127)
# For a rounding that gives infinity, or another shape.
RUINOUS = 1e30


class RoundedConstants:
    """Threads may share it."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.constants = model, constants_of(model.graph)
        self._sessions: dict[ir.Node, Session] = {}
        self._steps = {
            node: own[0].by_row(_grid(own[0]).scale)
            for node, own in self.constants.items()
            if own[0].is_table
        }

    def noise(self, value: ir.Value, tensors: Mapping[str, Any], power: np.ndarray) -> float:
        """Through one result of such a node, whose squared gradient is `power`."""
        node, wanted = edit.producer(value), tensors[edit.name(value)]
        with np.errstate(all="ignore"):
            got = self._result(node, value, tensors)
            if got.shape != wanted.shape or (np.isfinite(wanted) > np.isfinite(got)).any():
                return RUINOUS
            errors = np.nan_to_num(got.astype(np.float64) - wanted, True, 0, 0, 0)
            return min(float(np.vdot(power, np.square(errors))), RUINOUS)

    def _result(self, node: ir.Node, value: ir.Value, tensors: Mapping[str, Any]) -> np.ndarray:
        if (steps := self._steps.get(node)) is not None:
            indices = edit.operand(node, 1)
            places = tensors.get(edit.name(indices), edit.constant(indices))
            step = steps[places] if steps.ndim else steps
            return np.asarray(np.rint(tensors[edit.name(value)] / step) * step)
        if any(is_draw(n) for subgraph in edit.subgraphs(node) for n in subgraph.all_nodes()):
            return np.zeros(0)
        feed = {edit.name(v): tensors[edit.name(v)] for v in edit.reads(node) if not v.const_value}
        if node not in self._sessions:
            part = single_node_model(self._model, node, feed)
            editor = edit.Editor(part)
            for constant in self.constants[node]:
                rounded = _grid(constant).fake_quantize(constant.matrix()).reshape(constant.shape)
                editor.set_constant(part.graph[0], constant.index, rounded, constant.name)
            self._sessions[node] = Session(part, optimize=False)
        return self._sessions[node].run(feed)[edit.name(value)]


def _grid(constant: Constant) -> QuantParams:
    matrix = constant.matrix()
    with np.errstate(all="ignore"):
        return BYTES.fit(matrix.min(2, keepdims=True), matrix.max(2, keepdims=True))
