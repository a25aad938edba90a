"""What ONNX's operator definitions say about a node's types."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ptqflow.graph import edit

# Their result's type follows an attribute, or they count in a way that 16 bits cannot.
KEEP_TYPE = frozenset("Cast CastLike ConstantOfShape CumSum EyeLike Range".split())


def retypable(node: ir.Node, opset: int, dtype: str) -> tuple[list[int], list[ir.Value]] | None:
    """The input positions and outputs that share the first output's type, if it may be `dtype`."""
    kind = edit.kind(node)
    if kind in KEEP_TYPE or any(edit.subgraphs(node)) or not onnx.defs.has(kind, opset):
        return None
    schema = onnx.defs.get_schema(kind, opset)
    shared = schema.outputs[0].type_str
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    if f"tensor({dtype})" not in allowed.get(shared, ()):
        return None

    def shares(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> bool:
        return formals[min(index, len(formals) - 1)].type_str == shared

    inputs = [n for n, v in enumerate(node.inputs) if v is not None and shares(schema.inputs, n)]
    outputs = [v for n, v in enumerate(node.outputs) if v.name and shares(schema.outputs, n)]
    return (inputs, outputs) if inputs and outputs else None
