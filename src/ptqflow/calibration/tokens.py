"""Give loud tokens a scale of their own.

Transformers put values hundreds of times the usual size into a few tokens, and one grid for all
tokens then rounds the rest to nothing. A MatMul is linear in each token, so

    x @ W = ((x / f) @ W) * f,  with f = max(peak of the token / usual peak, 1)

holds exactly, and x / f fits one grid.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.channels import ChannelGroup
from ptqflow.graph import edit

# From this opset on, reductions take their axes as an input.
AXES_AS_INPUT = 18


def can_level(group: ChannelGroup) -> bool:
    return not group.folds and all(node.op_type == "MatMul" for node in group.readers)


def levelled(x: np.ndarray) -> tuple[np.ndarray, float]:
    """x / f, with this batch's median as the usual peak, and that median."""
    peaks = np.maximum(x.max(-1, keepdims=True), -x.min(-1, keepdims=True))
    usual = float(np.median(peaks)) if peaks.size else 0.0
    if not 0 < usual < np.inf:
        return x, 0.0
    with np.errstate(invalid="ignore"):
        return x / np.maximum(peaks / usual, 1), usual


def level(editor: edit.Editor, group: ChannelGroup, usual: float, opset: int) -> None:
    """Put the group's layers between the division and the multiplication by f."""
    x, name = group.tensors[0], edit.name(group.tensors[0])
    first = next(node for node in editor.graph if node in group.readers)

    def reduce(op_type: str) -> ir.Value:
        if opset < AXES_AS_INPUT:
            return editor.apply(first, op_type, [x], f"{name}_extreme", axes=[-1])
        axes = editor.constant(f"{name}_axes", np.array([-1], np.int64))
        return editor.apply(first, op_type, [x, axes], f"{name}_extreme")

    def number(value: float) -> ir.Value:
        return editor.constant(f"{name}_levelling", np.float32(value))

    peaks = [
        editor.apply(first, "Mul", [reduce(op_type), number(sign / usual)], f"{name}_peak")
        for op_type, sign in (("ReduceMax", 1), ("ReduceMin", -1))
    ]
    factor = editor.apply(first, "Max", [*peaks, number(1)], f"{name}_loudness")
    quiet = editor.apply(first, "Div", [x, factor], f"{name}_levelled")
    quiet.type, quiet.shape = x.type, x.shape
    for reader in group.readers:
        reader.replace_input_with(0, quiet)
        product = reader.outputs[0]
        restored = editor.append_to(product, "Mul", [factor], f"{product.name}_restored")
        editor.substitute(product, restored, spare=[edit.producer(restored)])
    group.tensors[0] = quiet
