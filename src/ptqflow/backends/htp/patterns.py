"""Write LayerNorm and GELU as the single operators that the HTP runs on integers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import Scheme
from ptqflow.graph import edit
from ptqflow.graph.patterns.layer_norm import terms_of
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.qdq import dequantized_constant, qparams_constants, qparams_of, round_trip

# Its kernel takes no wider gain, whatever the activations are.
GAIN = Scheme("uint8", symmetric=False)
# The codes of the largest bias. Far more would overflow the kernel's sums.
BIAS_STEPS = 2**20
# These give f times their result for f times either operand.
BILINEAR = ("Conv", "Gemm", "MatMul", "Mul")


def write_layer_norm(editor: edit.Editor, match: Match) -> None:
    terms, name = terms_of(match), edit.name(match.nodes[-1])
    assert terms is not None
    gain_grid = GAIN.fit(terms.gain.min(), terms.gain.max())
    gain = dequantized_constant(editor, match.nodes[0], f"{name}.gain", terms.gain, gain_grid)
    inputs = [match.input, gain]
    if peak := np.abs(terms.bias).max():
        step = np.float32(peak / BIAS_STEPS)
        stored = [np.rint(terms.bias / step).astype(np.int32), step, np.int32(0)]
        constants = [editor.constant(f"{name}.bias", array) for array in stored]
        inputs.append(editor.apply(match.nodes[0], "DequantizeLinear", constants, f"{name}.bias"))
    _replace(editor, match, "LayerNormalization", inputs, axis=-1, epsilon=terms.epsilon)


def write_gelu(editor: edit.Editor, match: Match, is_static: bool) -> None:
    """In a graph that is fully written. A factor goes into the grids, so no code changes."""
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
            _multiply(scale, match.factor**power)
        return
    quantizer = next(iter(result.consumers()))
    own = qparams_of(quantizer)
    unscaled = replace(own, scale=np.asarray(own.scale / match.factor, np.float32))
    qparams = qparams_constants(editor, f"{result.name}_unscaled", unscaled)
    rounded = round_trip(editor, quantizer, result, qparams)
    exact = own.scheme.fit(0, match.factor)
    factor = dequantized_constant(editor, quantizer, f"{result.name}_factor", match.factor, exact)
    quantizer.replace_input_with(
        0, editor.apply(quantizer, "Mul", [rounded, factor], f"{result.name}_scaled")
    )


def _scales_to_move(result: ir.Value) -> dict[ir.Value, int] | None:
    """Those of a result's grids (-1) and of the constants that multiply it (1), if only they do."""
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


def _multiply(constant: ir.Value, factor: float) -> None:
    array = np.asarray(np.asarray(edit.constant(constant)) * factor, np.float32)
    constant.const_value = ir.tensor(array, name=constant.name)


def _replace(
    editor: edit.Editor, match: Match, op_type: str, inputs: list[ir.Value], **attributes: float
) -> None:
    """The last node becomes the operator, and so the result keeps its name and its grid."""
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
