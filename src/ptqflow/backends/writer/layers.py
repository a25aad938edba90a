"""Replace one layer's float weights with the plan's quantized ones."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.blocks import add_block_product, as_float32, runs_in_blocks
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import STATIC, LayerWeights, Plan, Precision
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.qdq import qparams_constants
from ptqflow.transforms.rescale import AXES_AS_INPUT

# With a range for each token, its peak lies this many steps from the middle of uint8.
TOKEN_STEPS = 127


class LayerWriter:
    """Writes weights and biases. Run it after the activations have got their Q/DQ pairs."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._editor, self._plan, self._target = edit.Editor(model), plan, TARGETS[plan.target]
        # Layers that share a weight or an input also share its quantized form.
        self._stored: dict[tuple[object, ...], ir.Value] = {}
        self._dynamic_quantizers: dict[ir.Value, ir.Node] = {}
        self._by_token: dict[ir.Value, list[ir.Value]] = {}

    def write(self, layer: Layer, weights: LayerWeights) -> None:
        precision = self._plan.assignment[layer.name].precision
        may_unpack = self._plan.unpacks_weights and not weights.qparams.blocks
        if precision == "dynamic" and self._plan.token_ranges:
            self._write_by_token(layer, weights)
        elif precision == "dynamic":
            self._write_dynamic(layer, weights)
        elif runs_in_blocks(layer, self._plan):
            is_half = layer.name in self._plan.half_layers
            product = add_block_product(self._editor, layer, weights, is_half)
            self._replace(layer, weights, product, product.outputs[0])
        elif precision == "weights16" or (precision == "weights" and may_unpack):
            self._write_unpacked(layer, weights)
        else:
            self._write_dequantized(layer, weights, precision)

    def _write_dequantized(self, layer: Layer, weights: LayerWeights, precision: Precision) -> None:
        editor, node, qparams = self._editor, layer.node, weights.qparams
        axis = {"axis": layer.axis} if qparams.scale.size > 1 else {}
        if qparams.blocks:
            axis = {"axis": 1 - layer.axis, "block_size": qparams.blocks[0]}
        stored = self._store(layer, layer.as_weight(weights.qvalues), qparams)
        weight = editor.apply(node, "DequantizeLinear", stored, f"{layer.name}.weight", **axis)
        has_integer_bias = precision in STATIC and self._target.capabilities.integer_bias
        if has_integer_bias and weights.bias is not None:
            self._write_integer_bias(layer, weights.bias, qparams.scale)
        else:
            layer.store(editor, bias=weights.bias)
        weight = self._target.backend.legalize_weight(editor, layer, weight, self._plan)
        editor.set_input(node, layer.weight_index, weight)

    def _write_unpacked(self, layer: Layer, weights: LayerWeights) -> None:
        """Dequantize with Cast and Mul, which are folded at load. A DQ would run in every call."""
        editor, node, qparams = self._editor, layer.node, weights.qparams
        name, shape = edit.name(layer.weight), [1] * len(layer.shape)
        shape[layer.axis] = -1

        def apply(op_type: str, x: ir.Value, array: np.ndarray, key: str) -> ir.Value:
            constant = editor.constant(f"{name}_{key}", np.float32(array).reshape(shape))
            return editor.apply(node, op_type, [x, constant], f"{layer.name}.weight")

        qvalues = self._store_qvalues(layer, layer.as_weight(weights.qvalues), qparams)
        weight = editor.apply(node, "Cast", [qvalues], f"{layer.name}.codes", to=ir.DataType.FLOAT)
        if qparams.zero_point.any():
            weight = apply("Sub", weight, qparams.zero_point, "zero_point")
        weight = apply("Mul", weight, qparams.scale, "scale")
        layer.store(editor, bias=weights.bias)
        editor.set_input(node, layer.weight_index, weight)

    def _write_dynamic(self, layer: Layer, weights: LayerWeights) -> None:
        """Write dynamic quantization. For a MatMul, ONNX Runtime fuses these nodes into one."""
        editor, node, name, qparams = self._editor, layer.node, layer.name, weights.qparams
        if (source := layer.input) not in self._dynamic_quantizers:
            self._dynamic_quantizers[source] = editor.insert(
                node, "DynamicQuantizeLinear", [source], f"{source.name}_dynamic", num_outputs=3
            )
        x, x_scale, x_zero = self._dynamic_quantizers[source].outputs
        qvalues = layer.as_weight(weights.qvalues) if layer.is_conv else weights.qvalues[0].T
        w, w_scale, w_zero = self._store(layer, np.ascontiguousarray(qvalues), qparams)
        product = editor.insert(node, "MatMulInteger", [x, w, x_zero, w_zero], f"{name}_sums")
        sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
        scale = editor.insert(node, "Mul", [x_scale, w_scale], f"{name}_scale")
        if layer.is_conv:
            product.op_type = "ConvInteger"
            product.attributes.update(node.attributes)
            editor.set_constant(product, 3, qparams.zero_point.flat[0], f"{name}_zero_point")
            editor.set_constant(scale, 1, _by_output_channel(layer, qparams.scale), f"{name}_scale")
        result = editor.apply(node, "Mul", [sums, scale.outputs[0]], f"{name}_scaled")
        self._replace(layer, weights, product, result)

    def _write_by_token(self, layer: Layer, weights: LayerWeights) -> None:
        """Divide each token by its own peak, multiply in integers, and multiply the peak back."""
        editor, node, name = self._editor, layer.node, layer.name
        if layer.input not in self._by_token:
            self._by_token[layer.input] = _quantized_tokens(editor, node, layer.input)
        x, x_zero, peaks = self._by_token[layer.input]
        qparams = replace(weights.qparams, scale=weights.qparams.scale / np.float32(TOKEN_STEPS))
        w, scale, w_zero = self._store(layer, np.ascontiguousarray(weights.qvalues[0].T), qparams)
        product = editor.insert(node, "MatMulInteger", [x, w, x_zero, w_zero], f"{name}_sums")
        y = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
        for factor in (scale, peaks):
            y = editor.apply(node, "Mul", [y, factor], f"{name}_scaled")
        self._replace(layer, weights, product, y)

    def _replace(self, layer: Layer, weights: LayerWeights, product: ir.Node, y: ir.Value) -> None:
        """Replace the layer's node with `y` plus the float bias. `product` gets the node's name."""
        editor, name = self._editor, layer.name
        if layer.bias_add is not None:
            layer.store(editor, bias=weights.bias)
        elif weights.bias is not None:
            bias = editor.constant(f"{name}.bias", _by_output_channel(layer, weights.bias))
            y = editor.apply(layer.node, "Add", [y, bias], f"{name}_biased")
        editor.bypass(layer.node, y)
        product.name = name

    def _write_integer_bias(self, layer: Layer, bias: np.ndarray, weight_scale: np.ndarray) -> None:
        """The bias is added to the int32 sums, so its scale is input scale x weight scale."""
        editor, name = self._editor, f"{layer.name}.bias"
        input_scale = edit.constant(edit.producer(layer.input).inputs[1])
        assert input_scale is not None and layer.bias_port is not None
        scale = input_scale * np.resize(weight_scale, bias.size if weight_scale.size > 1 else ())
        limits = np.iinfo(np.int32)
        qvalues = np.rint(bias.astype(np.float64) / scale).clip(limits.min, limits.max)
        stored = [
            editor.constant(f"{name}_quantized", qvalues.astype(np.int32)),
            editor.constant(f"{name}_scale", scale),
            editor.constant(f"{name}_zero_point", np.zeros(np.shape(scale), np.int32)),
        ]
        axis = {"axis": 0} if np.ndim(scale) else {}
        dequantized = editor.apply(layer.node, "DequantizeLinear", stored, name, **axis)
        editor.set_input(*layer.bias_port, dequantized)

    def _store(self, layer: Layer, qvalues: np.ndarray, qparams: QuantParams) -> list[ir.Value]:
        """Add initializers for the quantized weights, their scale and their zero point."""
        editor, name = self._editor, edit.name(layer.weight)
        stored = self._store_qvalues(layer, qvalues, qparams)
        if not qparams.blocks:
            return [stored, *qparams_constants(editor, name, qparams)]
        scale = editor.constant(f"{name}_scale", layer.as_weight(qparams.stored_scale))
        scale = as_float32(editor, layer.node, scale)
        zero_point = qparams.zero_point.astype(DTYPES[qparams.scheme.dtype].onnx.numpy())
        return [stored, scale, editor.constant(f"{name}_zero_point", layer.as_weight(zero_point))]

    def _store_qvalues(self, layer: Layer, qvalues: np.ndarray, qparams: QuantParams) -> ir.Value:
        name, dtype = edit.name(layer.weight), DTYPES[qparams.scheme.dtype].onnx.numpy()
        key = (name, dtype, qvalues.shape, hashlib.sha256(qvalues.data).digest())
        if key not in self._stored:
            array = np.asarray(qvalues, dtype)
            self._stored[key] = self._editor.constant(f"{name}_quantized", array)
        return self._stored[key]


def _quantized_tokens(editor: edit.Editor, consumer: ir.Node, x: ir.Value) -> list[ir.Value]:
    """Return x over each token's peak in uint8, its zero point, and the peaks."""

    def apply(op_type: str, source: ir.Value, *constants: object, **attributes: object) -> ir.Value:
        inputs = [source, *(editor.constant(f"{x.name}_term", np.asarray(c)) for c in constants)]
        return editor.apply(consumer, op_type, inputs, f"{x.name}_{op_type.lower()}", **attributes)

    if editor.graph.opset_imports[""] < AXES_AS_INPUT:
        peaks = apply("ReduceMax", apply("Abs", x), axes=[-1])
    else:
        peaks = apply("ReduceMax", apply("Abs", x), np.array([-1], np.int64))
    peaks = apply("Max", peaks, np.finfo(np.float32).tiny)  # A token of zeros would give NaN.
    levelled = editor.apply(consumer, "Div", [x, peaks], f"{x.name}_levelled")
    qvalues = apply("QuantizeLinear", levelled, np.float32(1 / TOKEN_STEPS), np.uint8(128))
    return [qvalues, edit.operand(edit.producer(qvalues), 2), peaks]


def _by_output_channel(layer: Layer, array: np.ndarray) -> np.ndarray:
    """Shape one value per channel so that it broadcasts against the layer's output."""
    return array.reshape(-1, *[1] * (len(layer.shape) - 2))
