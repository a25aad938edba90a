"""Write an Einsum with one constant operand as a MatMul, between any Reshapes and Transposes."""

import math
import string
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.names import inherit


class _Labels(NamedTuple):
    """The axes of the activation, the constant and the result."""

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
        """Of one matrix with each row: no diagonal, no sum of one side, no matrix for each head."""
        once = all(len(set(term)) == len(term) for term in self)
        kept = sorted(self.positions + self.channels) == sorted(self.result)
        whole = sorted(self.summed + self.channels) == sorted(self.weight)
        return once and kept and whole and bool(self.summed and self.channels)


def einsums_as_matmuls(model: ir.Model) -> int:
    editor, count = edit.Editor(model), 0
    for node in model.graph:
        if edit.kind(node) != "Einsum" or len(node.inputs) != 2:
            continue
        if len(sources := edit.activations(node)) != 1:
            continue
        (weight,) = edit.constants(node)
        labels = _labels(node, sources[0])
        if weight.dtype == np.float32 and weight.size and labels and labels.is_product:
            _respell(editor, node, sources[0], weight, labels)
            count += 1
    return count


def _labels(node: ir.Node, x: ir.Value) -> _Labels | None:
    given, arrow, result = edit.attribute(node, "equation").replace(" ", "").partition("->")
    own, weight = given.split(",")[:: 1 if node.inputs[0] is x else -1]
    if not arrow:
        single = (c for c in given if c.isalpha() and given.count(c) == 1)
        result = "..." * ("..." in given) + "".join(sorted(single))
    if "..." in weight:
        return None
    if "..." not in own:
        return _Labels(own, weight, result)
    if x.shape is None:
        # Of unknown rank, so only a form that needs no axis counted will do.
        is_plain = own[:-1] == result[:-1] and own[-1] in weight and len(weight) == 2
        return _Labels(own[-1], weight, result[-1]) if is_plain else None
    unused = "".join(c for c in string.ascii_letters if c not in given)
    spelled = unused[: len(x.shape) - len(own) + len("...")]
    return _Labels(own.replace("...", spelled), weight, result.replace("...", spelled))


def _respell(
    editor: edit.Editor, node: ir.Node, x: ir.Value, weight: np.ndarray, labels: _Labels
) -> None:
    name, positions, lengths = edit.name(node), labels.positions, dict[str, int]()
    lengths.update(zip(labels.weight, weight.shape, strict=True))
    inputs, channels = (
        [lengths[label] for label in part] for part in (labels.summed, labels.channels)
    )

    def transposed(value: ir.Value, have: list[str], wanted: list[str]) -> ir.Value:
        if have == wanted:
            return value
        order = list(map(have.index, wanted))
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
    inherit(product, node)


def _take_bias(editor: edit.Editor, node: ir.Node, channels: list[int]) -> np.ndarray | None:
    """Remove the Add of a bias, which must come before the Reshape to be the layer's own."""
    result = node.outputs[0]
    if (add := edit.only_consumer(result)) is None or edit.kind(add) != "Add":
        return None
    bias = edit.constant(edit.other_operand(add, result))
    if bias is None or list(bias.shape) != channels:
        return None
    editor.bypass(add, result)
    return bias.reshape(-1)
