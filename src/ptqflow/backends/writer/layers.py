"""Replace one layer's float weights with planned codes."""

import hashlib

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.blocks import runs_in_blocks, write_block_layer
from ptqflow.backends.writer.dynamic import write_dynamic_layer
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import STATIC, LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.qdq import qparams_constants


class LayerWriter:
    """Works on a graph whose activations are already on their grids."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._editor, self._plan, self._target = edit.Editor(model), plan, TARGETS[plan.target]
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self._measured: dict[ir.Value, ir.Node] = {}

    def write(self, layer: Layer, weights: LayerWeights) -> None:
        precision = self._plan.assignment[layer.name].precision
        if precision == "dynamic":
            self._write_dynamic(layer, weights)
            return
        editor, node = self._editor, layer.node
        if runs_in_blocks(layer, self._plan):
            write_block_layer(editor, layer, weights)
            return
        unpacks = (
            precision == "weights" and self._plan.unpacks_weights and not weights.qparams.blocks
        )
        if unpacks or precision == "weights16":
            self._write_unpacked(layer, weights)
            return
        axis = {"axis": layer.axis} if weights.qparams.scale.size > 1 else {}
        if weights.qparams.blocks:
            axis = {"axis": 1 - layer.axis, "block_size": weights.qparams.blocks[0]}
        stored = self._store(layer, layer.as_weight(weights.qvalues), weights)
        restored = editor.apply(node, "DequantizeLinear", stored, f"{layer.name}.weight", **axis)
        integer_bias = precision in STATIC and self._target.capabilities.integer_bias
        if integer_bias and weights.bias is not None:
            self._write_integer_bias(layer, weights.bias, weights.qparams.scale)
        else:
            layer.store(editor, bias=weights.bias)
        restored = self._target.backend.legalize_weight(editor, layer, restored, self._plan)
        editor.set_input(node, layer.weight_index, restored)

    def _write_unpacked(self, layer: Layer, weights: LayerWeights) -> None:
        """A runtime folds Cast and Mul as it loads them, and runs DequantizeLinear each time."""
        editor, node, qparams = self._editor, layer.node, weights.qparams
        name, shape = edit.name(layer.weight), [1] * len(layer.shape)
        shape[layer.axis] = -1

        def apply(op_type: str, x: ir.Value, array: np.ndarray, key: str) -> ir.Value:
            constant = editor.constant(f"{name}_{key}", np.float32(array).reshape(shape))
            return editor.apply(node, op_type, [x, constant], f"{layer.name}.weight")

        qvalues = self._codes(layer, layer.as_weight(weights.qvalues), qparams)
        steps = editor.apply(node, "Cast", [qvalues], f"{layer.name}.codes", to=ir.DataType.FLOAT)
        if qparams.zero_point.any():
            steps = apply("Sub", steps, qparams.zero_point, "zero_point")
        restored = apply("Mul", steps, qparams.scale, "scale")
        layer.store(editor, bias=weights.bias)
        editor.set_input(node, layer.weight_index, restored)

    def _codes(self, layer: Layer, qvalues: np.ndarray, qparams: QuantParams) -> ir.Value:
        """Tied weights store theirs once."""
        name, dtype = edit.name(layer.weight), DTYPES[qparams.scheme.dtype].onnx.numpy()
        key = (name, dtype, qvalues.shape, hashlib.sha256(qvalues.data).digest())
        if key not in self._shared:
            self._shared[key] = self._editor.constant(
                f"{name}_quantized", np.asarray(qvalues, dtype)
            )
        return self._shared[key]

    def _store(self, layer: Layer, qvalues: np.ndarray, weights: LayerWeights) -> list[ir.Value]:
        """The initializers for codes, scale and zero point."""
        editor, name, qparams = self._editor, edit.name(layer.weight), weights.qparams
        stored = self._codes(layer, qvalues, qparams)
        if not qparams.blocks:
            return [stored, *qparams_constants(editor, name, qparams)]
        zero_points = layer.as_weight(qparams.zero_point).astype(
            DTYPES[qparams.scheme.dtype].onnx.numpy()
        )
        return [
            stored,
            editor.constant(f"{name}_scale", layer.as_weight(qparams.scale)),
            editor.constant(f"{name}_zero_point", zero_points),
        ]

    def _write_integer_bias(self, layer: Layer, bias: np.ndarray, weight_scale: np.ndarray) -> None:
        editor, name = self._editor, f"{layer.name}.bias"
        input_scale = edit.constant(edit.producer(layer.input).inputs[1])
        assert input_scale is not None and layer.bias_port is not None
        scale = input_scale * (
            weight_scale.reshape(-1) if weight_scale.size > 1 else weight_scale.reshape(())
        )
        limits = np.iinfo(np.int32)
        qvalues = np.rint(bias.astype(np.float64) / scale).clip(limits.min, limits.max)
        stored = [
            editor.constant(f"{name}_quantized", qvalues.astype(np.int32)),
            editor.constant(f"{name}_scale", scale),
            editor.constant(f"{name}_zero_point", np.zeros(np.shape(scale), np.int32)),
        ]
        axis = {"axis": 0} if np.ndim(scale) else {}
        restored = editor.apply(layer.node, "DequantizeLinear", stored, name, **axis)
        editor.set_input(*layer.bias_port, restored)

    def _write_dynamic(self, layer: Layer, weights: LayerWeights) -> None:
        if layer.input not in self._measured:
            self._measured[layer.input] = self._editor.insert(
                layer.node, "DynamicQuantizeLinear", [layer.input], f"{layer.input.name}_dynamic", 3
            )
        qvalues = layer.as_weight(weights.qvalues) if layer.is_conv else weights.qvalues[0].T
        stored = self._store(layer, np.ascontiguousarray(qvalues), weights)
        write_dynamic_layer(self._editor, layer, weights, stored, self._measured[layer.input])
