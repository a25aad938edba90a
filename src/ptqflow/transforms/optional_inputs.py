"""Keep optional inputs from being folded or quantized as if they were constants."""

from collections.abc import Iterable

import onnx_ir as ir

from ptqflow.graph import edit

Defaults = dict[str, ir.TensorProtocol]


def detach_defaults(model: ir.Model, inputs: Iterable[ir.Value]) -> Defaults:
    """Remove and return these inputs' defaults, since the passes fold every initializer."""
    defaults: Defaults = {}
    for value in inputs:
        if value.const_value is not None:
            defaults[edit.name(value)] = value.const_value
            del model.graph.initializers[edit.name(value)]
            value.const_value = None
    return defaults


def attach_defaults(model: ir.Model, defaults: Defaults) -> None:
    for value in model.graph.inputs:
        if value.name in defaults:
            value.const_value = defaults[edit.name(value)]
            model.graph.register_initializer(value)


def read_through_identities(model: ir.Model) -> None:
    """Put an Identity after each optional input, so that its consumers see an activation."""
    editor = edit.Editor(model)
    for value in model.graph.inputs:
        if value.is_initializer() and (uses := list(value.uses())):
            identity = editor.append_to(value, "Identity", [], f"{value.name}_value")
            identity.type, identity.shape = value.type, value.shape
            for node, index in uses:
                node.replace_input_with(index, identity)
