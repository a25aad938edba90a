"""Write LayerNorm and GELU as the single operators that the HTP runs on integers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import Scheme
from ptqflow.graph import edit
from ptqflow.graph.patterns.layer_norm import terms_of
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.qdq import dequantized_constant, qparams_constants, qparams_of, round_trip

# The LayerNorm kernel takes its gain (gamma) only in 8 bits, even with 16-bit activations.
GAIN_SCHEME = Scheme("uint8", symmetric=False)
# LayerNorm's int32 bias is scaled to this peak. Much larger values overflow the kernel's sums.
MAX_QUANTIZED_BIAS = 2**20
# For these operators, multiplying either operand by a factor multiplies the output by it too.
BILINEAR = ("Conv", "Gemm", "MatMul", "Mul")


def write_layer_norm(editor: edit.Editor, match: Match) -> None:
    terms, name = terms_of(match), edit.name(match.nodes[-1])
    assert terms is not None
    gain_qparams = GAIN_SCHEME.fit(terms.gain.min(), terms.gain.max())
    gain = dequantized_constant(editor, match.nodes[0], f"{name}.gain", terms.gain, gain_qparams)
    inputs = [match.input, gain]
    if peak := np.abs(terms.bias).max():
        scale = np.float32(peak / MAX_QUANTIZED_BIAS)
        stored = [np.rint(terms.bias / scale).astype(np.int32), scale, np.int32(0)]
        constants = [editor.constant(f"{name}.bias", array) for array in stored]
        inputs.append(editor.apply(match.nodes[0], "DequantizeLinear", constants, f"{name}.bias"))
    _replace(editor, match, "LayerNormalization", inputs, axis=-1, epsilon=terms.epsilon)


def write_gelu(editor: edit.Editor, match: Match, is_static: bool) -> None:
    """Replace a pattern that computes factor x GELU(x), in a graph that has all its Q/DQ pairs.

    The Gelu operator has no factor. Where possible, the factor moves into the scales downstream,
    which changes no quantized value. Otherwise a Mul applies it.
    """
    _replace(editor, match, "Gelu", [match.input])
    if match.factor == 1:
        return
    result = match.output
    if not is_static:
        factor = editor.constant(f"{result.name}_factor", np.float32(match.factor))
        scaled = editor.append_to(result, "Mul", [factor], f"{result.name}_scaled")
        editor.substitute(result, scaled, except_in=[edit.producer(scaled)])
        return
    if (scales := _scales_to_move(result)) is not None:
        for scale, power in scales.items():
            moved = np.asarray(edit.constant(scale)) * match.factor**power
            scale.const_value = ir.tensor(np.asarray(moved, np.float32), name=scale.name)
        return
    quantizer = next(iter(result.consumers()))
    qparams = qparams_of(quantizer)
    unscaled = replace(qparams, scale=np.asarray(qparams.scale / match.factor, np.float32))
    constants = qparams_constants(editor, f"{result.name}_unscaled", unscaled)
    rounded = round_trip(editor, quantizer, result, constants)
    exact = qparams.scheme.fit(0, match.factor)
    factor = dequantized_constant(editor, quantizer, f"{result.name}_factor", match.factor, exact)
    scaled = editor.apply(quantizer, "Mul", [rounded, factor], f"{result.name}_scaled")
    quantizer.replace_input_with(0, scaled)


def _scales_to_move(result: ir.Value) -> dict[ir.Value, int] | None:
    """Map each scale that must absorb the GELU's factor to -1 (divide by it) or 1 (multiply).

    The scales of `result` get -1. The scales of constants that multiply `result`, such as the next
    layer's weights, get 1. Returns None if `result` has any other use.
    """
    scales, values = {}, [result]
    for value in values:
        if value.is_graph_output():
            return None
        for node, index in value.uses():
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                scales[edit.operand(node, 1)] = -1
                values.append(node.outputs[0])
                continue
            other = edit.operand(node, 1 - index).producer() if node.op_type in BILINEAR else None
            if edit.kind(other) != "DequantizeLinear" or other is None or edit.activations(other):
                return None
            scales[edit.operand(other, 1)] = 1
    return scales


def _replace(
    editor: edit.Editor, match: Match, op_type: str, inputs: list[ir.Value], **attributes: float
) -> None:
    """Turn the pattern's last node into `op_type`, so the output keeps its name in the plan."""
    last = match.nodes[-1]
    last.op_type, last.domain = op_type, ""
    last.attributes.clear()
    for attribute in ir.convenience.convert_attributes(attributes):
        last.attributes.add(attribute)
    last.resize_outputs(1)
    for index in range(max(len(inputs), len(last.inputs))):
        editor.set_input(last, index, inputs[index] if index < len(inputs) else None)
    last.resize_inputs(len(inputs))
    for node in reversed(match.nodes[:-1]):
        editor.remove(node)
