"""Write an Einsum with one constant operand as a MatMul, between any Reshapes and Transposes."""

import math
import string
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.names import inherit_name


class _Labels(NamedTuple):
    """The equation's letters for the axes of the activation, the constant and the result."""

    x: str
    weight: str
    result: str

    @property
    def summed(self) -> list[str]:
        return [label for label in self.x if label in self.weight]

    @property
    def positions(self) -> list[str]:
        return [label for label in self.x if label not in self.weight]

    @property
    def channels(self) -> list[str]:
        return [label for label in self.result if label in self.weight]

    @property
    def is_product(self) -> bool:
        """The Einsum multiplies every row of x by one and the same matrix.

        That excludes diagonals, sums over an axis of one operand, and a matrix for each head.
        """
        no_repeats = all(len(set(term)) == len(term) for term in self)
        fills_result = sorted(self.positions + self.channels) == sorted(self.result)
        fills_weight = sorted(self.summed + self.channels) == sorted(self.weight)
        return no_repeats and fills_result and fills_weight and bool(self.summed and self.channels)


def einsums_as_matmuls(model: ir.Model) -> int:
    """Return the number of Einsums that were replaced."""
    editor, count = edit.Editor(model), 0
    for node in model.graph:
        if edit.kind(node) != "Einsum" or len(node.inputs) != 2:
            continue
        if len(sources := edit.activations(node)) != 1:
            continue
        (weight,) = edit.constants(node)
        labels = _labels(node, sources[0])
        if weight.dtype == np.float32 and weight.size and labels and labels.is_product:
            _replace(editor, node, sources[0], weight, labels)
            count += 1
    return count


def _labels(node: ir.Node, x: ir.Value) -> _Labels | None:
    """Parse the equation, with letters in place of any ellipsis."""
    operands, arrow, result = edit.attribute(node, "equation").replace(" ", "").partition("->")
    x_labels, weight_labels = operands.split(",")
    if node.inputs[0] is not x:
        x_labels, weight_labels = weight_labels, x_labels
    if not arrow:
        # The implicit result has the letters that appear once, in alphabetical order.
        single = (c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = "..." * ("..." in operands) + "".join(sorted(single))
    if "..." in weight_labels:
        return None
    if "..." not in x_labels:
        return _Labels(x_labels, weight_labels, result)
    if x.shape is None:
        # With an unknown rank, only the form "...i,io->...o" can be a plain MatMul.
        is_plain = (
            x_labels[:-1] == result[:-1]
            and x_labels[-1] in weight_labels
            and len(weight_labels) == 2
        )
        return _Labels(x_labels[-1], weight_labels, result[-1]) if is_plain else None
    unused = "".join(c for c in string.ascii_letters if c not in operands)
    ellipsis = unused[: len(x.shape) - len(x_labels) + len("...")]
    return _Labels(
        x_labels.replace("...", ellipsis), weight_labels, result.replace("...", ellipsis)
    )


def _replace(
    editor: edit.Editor, node: ir.Node, x: ir.Value, weight: np.ndarray, labels: _Labels
) -> None:
    name, positions = edit.name(node), labels.positions
    lengths = dict(zip(labels.weight, weight.shape, strict=True))
    inputs = [lengths[label] for label in labels.summed]
    channels = [lengths[label] for label in labels.channels]

    def transposed(value: ir.Value, current: list[str], wanted: list[str]) -> ir.Value:
        if current == wanted:
            return value
        order = list(map(current.index, wanted))
        return editor.apply(node, "Transpose", [value], f"{name}_turned", perm=order)

    def reshaped(value: ir.Value, tail: list[int]) -> ir.Value:
        shape = editor.constant(f"{name}_shape", np.array([0] * len(positions) + tail, np.int64))
        return editor.apply(node, "Reshape", [value, shape], f"{name}_reshaped")

    x = transposed(x, list(labels.x), positions + labels.summed)
    x = reshaped(x, [math.prod(inputs)]) if len(inputs) > 1 else x
    matrix = weight.transpose(list(map(labels.weight.index, labels.summed + labels.channels)))
    stored = editor.constant(f"{name}.weight", matrix.reshape(math.prod(inputs), -1))
    product = editor.insert(node, "MatMul", [x, stored], f"{name}_product")
    y = product.outputs[0]
    if len(channels) > 1:
        is_in_order = list(labels.result) == positions + labels.channels
        if is_in_order and (bias := _take_bias(editor, node, channels)) is not None:
            y = editor.apply(node, "Add", [y, editor.constant(f"{name}.bias", bias)], f"{name}_sum")
        y = reshaped(y, channels)
    editor.bypass(node, transposed(y, positions + labels.channels, list(labels.result)))
    inherit_name(product, node)


def _take_bias(editor: edit.Editor, node: ir.Node, channels: list[int]) -> np.ndarray | None:
    """Remove and return the bias after the Einsum, so that it can directly follow the MatMul."""
    result = node.outputs[0]
    if (add := edit.only_consumer(result)) is None or edit.kind(add) != "Add":
        return None
    bias = edit.constant(edit.other_operand(add, result))
    if bias is None or list(bias.shape) != channels:
        return None
    editor.bypass(add, result)
    return bias.reshape(-1)
