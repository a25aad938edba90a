"""What ONNX's operator definitions say about a node's types."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ptqflow.graph import edit

# Their result's type follows an attribute, or they count in a way that 16 bits cannot, or their
# definition holds a float32 constant.
KEEP_TYPE = frozenset(
    "Cast CastLike ConstantOfShape CumSum EyeLike MeanVarianceNormalization Range".split()
)
# Further types that may differ from the result's by the schema, and not in ONNX Runtime.
TIED_TYPES = {"Attention": ("T2", "U"), "RMSNormalization": ("T",)}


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
        return formals[min(index, len(formals) - 1)].type_str in (shared, *TIED_TYPES.get(kind, ()))

    # Attention's mask may be boolean.
    numbers = [n for n, v in enumerate(node.inputs) if v and v.dtype != ir.DataType.BOOL]
    inputs = [n for n in numbers if shares(schema.inputs, n)]
    outputs = [v for n, v in enumerate(node.outputs) if v.name and shares(schema.outputs, n)]
    return (inputs, outputs) if inputs and outputs else None
