"""Replace one layer's float weights with planned codes."""

import hashlib

import numpy as np
import onnx_ir as ir

from ptqflow.emit.activations import grid_constants
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.planning.plan import LayerWeights, Plan


class LayerWriter:
    """Works on a graph whose activations are already on their grids."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._editor, self._plan = edit.Editor(model), plan
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self._measured: dict[ir.Value, ir.Node] = {}

    def write(self, layer: Layer, weights: LayerWeights) -> None:
        precision = self._plan.placement[layer.name].precision
        if precision == "dynamic":
            self._write_dynamic(layer, weights)
            return
        editor, node = self._editor, layer.node
        axis = {"axis": layer.axis} if weights.grid.scale.size > 1 else {}
        stored = self._store(layer, layer.as_weight(weights.codes), weights)
        restored = editor.apply(node, "DequantizeLinear", stored, f"{layer.name}.weight", **axis)
        if precision == "integer" and weights.bias is not None:
            self._write_integer_bias(layer, weights.bias, weights.grid.scale)
        else:
            layer.store(editor, bias=weights.bias)
        editor.set_input(node, layer.weight_index, restored)

    def _store(self, layer: Layer, codes: np.ndarray, weights: LayerWeights) -> list[ir.Value]:
        """The initializers for codes, scale and zero point. Tied weights store codes once."""
        name = edit.name(layer.weight)
        key = (name, codes.shape, hashlib.sha256(codes.data).digest())
        if key not in self._shared:
            self._shared[key] = self._editor.constant(f"{name}_quantized", codes)
        return [self._shared[key], *grid_constants(self._editor, name, weights.grid)]

    def _write_integer_bias(self, layer: Layer, bias: np.ndarray, weight_scale: np.ndarray) -> None:
        editor, name = self._editor, f"{layer.name}.bias"
        input_scale = edit.constant(edit.producer(layer.input).inputs[1])
        assert input_scale is not None and layer.bias_port is not None
        scale = input_scale * (
            weight_scale.reshape(-1) if weight_scale.size > 1 else weight_scale.reshape(())
        )
        limits = np.iinfo(np.int32)
        codes = np.rint(bias.astype(np.float64) / scale).clip(limits.min, limits.max)
        stored = [
            editor.constant(f"{name}_quantized", codes.astype(np.int32)),
            editor.constant(f"{name}_scale", scale),
            editor.constant(f"{name}_zero_point", np.zeros(np.shape(scale), np.int32)),
        ]
        axis = {"axis": 0} if np.ndim(scale) else {}
        restored = editor.apply(layer.node, "DequantizeLinear", stored, name, **axis)
        editor.set_input(*layer.bias_port, restored)

    def _write_dynamic(self, layer: Layer, weights: LayerWeights) -> None:
        """The standard operators that ONNX Runtime fuses into DynamicQuantizeMatMul."""
        editor, node, name = self._editor, layer.node, layer.name
        if layer.input not in self._measured:
            self._measured[layer.input] = editor.insert(
                node, "DynamicQuantizeLinear", [layer.input], f"{layer.input.name}_dynamic", 3
            )
        x, x_scale, x_zero = self._measured[layer.input].outputs
        w, w_scale, w_zero = self._store(layer, np.ascontiguousarray(weights.codes[0].T), weights)
        product = editor.insert(node, "MatMulInteger", [x, w, x_zero, w_zero], f"{name}_sums")
        sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
        scale = editor.apply(node, "Mul", [x_scale, w_scale], f"{name}_scale")
        result = editor.apply(node, "Mul", [sums, scale], f"{name}_scaled")
        if layer.bias_add is not None:
            layer.store(editor, bias=weights.bias)
        elif weights.bias is not None:
            bias = editor.constant(f"{name}.bias", weights.bias)
            result = editor.apply(node, "Add", [result, bias], f"{name}_biased")
        editor.bypass(node, result)
        product.name = name
