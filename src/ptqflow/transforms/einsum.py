"""Rewrite an Einsum with one constant operand as a MatMul, adding Reshapes and Transposes."""

import math
import string

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.cleanup import inherit_name

# The equation's letters for the axes of the activation, the constant and the result.
_Labels = tuple[str, str, str]


def einsums_as_matmuls(model: ir.Model) -> int:
    """Replace each Einsum that is a product with a weight matrix. Return how many there were."""
    editor, count = edit.Editor(model), 0
    for node in model.graph:
        if edit.kind(node) == "Einsum" and len(node.inputs) == 2 and len(edit.constants(node)) == 1:
            (x,), (weight,) = edit.activations(node), edit.constants(node)
            labels = _labels(node, x)
            if weight.dtype == np.float32 and weight.size and labels and _is_product(*labels):
                _replace(editor, node, x, weight, labels)
                count += 1
    return count


def _labels(node: ir.Node, x: ir.Value) -> _Labels | None:
    """Parse the equation, with letters in place of any ellipsis."""
    operands, arrow, result = edit.attribute(node, "equation").replace(" ", "").partition("->")
    x_labels, weight_labels = operands.split(",")
    if node.inputs[0] is not x:
        x_labels, weight_labels = weight_labels, x_labels
    if not arrow:
        # Without "->", the result has the letters that appear once, in alphabetical order.
        single = (c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = "..." * ("..." in operands) + "".join(sorted(single))
    if "..." in weight_labels:
        return None
    if "..." not in x_labels:
        return x_labels, weight_labels, result
    if x.shape is None:
        # With an unknown rank, only the form "...i,io->...o" can be a plain MatMul.
        is_matrix = len(weight_labels) == 2 and x_labels[-1] in weight_labels
        keeps_rows = x_labels[:-1] == result[:-1]
        return (x_labels[-1], weight_labels, result[-1]) if is_matrix and keeps_rows else None
    unused = "".join(c for c in string.ascii_letters if c not in operands)
    ellipsis = unused[: len(x.shape) - len(x_labels) + len("...")]
    return x_labels.replace("...", ellipsis), weight_labels, result.replace("...", ellipsis)


def _is_product(x: str, weight: str, result: str) -> bool:
    """Return whether the equation multiplies every row of x by one and the same matrix.

    Diagonals, sums within one operand, and a separate matrix for each attention head do not count.
    """
    no_repeats = all(len(set(term)) == len(term) for term in (x, weight, result))
    summed, channels = set(x) & set(weight), set(weight) - set(x)
    return no_repeats and set(result) == set(x) ^ set(weight) and bool(summed and channels)


def _replace(
    editor: edit.Editor, node: ir.Node, x: ir.Value, weight: np.ndarray, labels: _Labels
) -> None:
    name, (x_labels, weight_labels, result) = edit.name(node), labels
    positions = [label for label in x_labels if label not in weight_labels]
    summed = [label for label in x_labels if label in weight_labels]
    channels = [label for label in result if label in weight_labels]
    matrix = weight.transpose(list(map(weight_labels.index, summed + channels)))
    fan_in, channel_shape = math.prod(matrix.shape[: len(summed)]), matrix.shape[len(summed) :]

    def transposed(value: ir.Value, current: list[str], wanted: list[str]) -> ir.Value:
        if current == wanted:
            return value
        order = list(map(current.index, wanted))
        return editor.apply(node, "Transpose", [value], f"{name}_turned", perm=order)

    def reshaped(value: ir.Value, *tail: int) -> ir.Value:
        shape = editor.constant(f"{name}_shape", np.array((0,) * len(positions) + tail, np.int64))
        return editor.apply(node, "Reshape", [value, shape], f"{name}_reshaped")

    x = transposed(x, list(x_labels), positions + summed)
    x = reshaped(x, fan_in) if len(summed) > 1 else x
    stored = editor.constant(f"{name}.weight", matrix.reshape(fan_in, -1))
    product = editor.insert(node, "MatMul", [x, stored], f"{name}_product")
    y = product.outputs[0]
    if len(channels) > 1:
        is_in_order = list(result) == positions + channels
        if is_in_order and (bias := _take_bias(editor, node, channel_shape)) is not None:
            y = editor.apply(node, "Add", [y, editor.constant(f"{name}.bias", bias)], f"{name}_sum")
        y = reshaped(y, *channel_shape)
    editor.bypass(node, transposed(y, positions + channels, list(result)))
    inherit_name(product, node)


def _take_bias(editor: edit.Editor, node: ir.Node, shape: tuple[int, ...]) -> np.ndarray | None:
    """Remove and return the bias after the Einsum, so that it can directly follow the MatMul."""
    result = node.outputs[0]
    if (add := edit.only_consumer(result)) is None or edit.kind(add) != "Add":
        return None
    bias = edit.constant(edit.other_operand(add, result))
    if bias is None or bias.shape != shape:
        return None
    editor.bypass(add, result)
    return bias.reshape(-1)
