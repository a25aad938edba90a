"""Measure the noise from quantizing large constants, such as embedding tables or LSTM weights.

`measure.py` has a formula for the weight noise of a Conv or MatMul, but not of a Gather or LSTM. So
such a node is run alone with its constants rounded to 8 bits, and compared with its float output.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import Tensors, array_of, finite_or_zero
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.extract import single_node_model
from ptqflow.runtime.draws import is_draw
from ptqflow.runtime.session import Session

INT8 = Scheme("int8", symmetric=True, reach=127)
# If rounding causes an overflow or changes a shape, this noise makes the solver keep the node
# float. It is not infinity, so that sums of noise stay finite.
MAX_NOISE = 1e30


class RoundedConstants:
    """Runs nodes with their constants in 8 bits. Several threads may use one instance."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.constants = model, constants_of(model.graph)
        self._sessions: dict[ir.Node, Session] = {}
        self._table_scales = {
            node: constants[0].by_row(_per_row_qparams(constants[0]).scale)
            for node, constants in self.constants.items()
            if constants[0].is_table
        }

    def noise(self, value: ir.Value, tensors: Tensors, power: np.ndarray) -> float:
        """Noise from rounding the constants of `value`'s producer, given `power` = gradient^2."""
        node, exact = edit.producer(value), tensors[edit.name(value)]
        with np.errstate(all="ignore"):
            rounded = self._rounded_output(node, value, tensors)
            if rounded.shape != exact.shape or (np.isfinite(exact) & ~np.isfinite(rounded)).any():
                return MAX_NOISE
            errors = finite_or_zero(rounded.astype(np.float64) - exact)
            return min(float(np.vdot(power, np.square(errors))), MAX_NOISE)

    def _rounded_output(self, node: ir.Node, value: ir.Value, tensors: Tensors) -> np.ndarray:
        if (scales := self._table_scales.get(node)) is not None:
            # Rounding the rows that were looked up avoids a copy of the whole table.
            scale = scales[array_of(node.inputs[1], tensors)] if scales.ndim else scales
            return np.asarray(np.rint(tensors[edit.name(value)] / scale) * scale)
        if any(is_draw(n) for subgraph in edit.subgraphs(node) for n in subgraph.all_nodes()):
            return np.zeros(0)  # Random outputs cannot be compared, so force MAX_NOISE.
        feed = {edit.name(v): tensors[edit.name(v)] for v in edit.reads(node) if not v.const_value}
        if node not in self._sessions:
            part = single_node_model(self._model, node, feed)
            editor = edit.Editor(part)
            for constant in self.constants[node]:
                matrix = _per_row_qparams(constant).fake_quantize(constant.matrix())
                rounded = matrix.reshape(constant.shape)
                editor.set_constant(part.graph[0], constant.index, rounded, constant.name)
            self._sessions[node] = Session(part, optimize=False)
        return self._sessions[node].run(feed)[edit.name(value)]


def _per_row_qparams(constant: Constant) -> QuantParams:
    matrix = constant.matrix()
    with np.errstate(all="ignore"):
        return INT8.fit(matrix.min(2, keepdims=True), matrix.max(2, keepdims=True))
