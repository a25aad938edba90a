"""Find out from ONNX's operator schemas whether a node can compute in another float type."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ptqflow.graph import edit

# These operators stay float32: an attribute sets their output's type, or they count further than
# 16-bit floats can, or their definition holds a float32 constant.
KEEP_TYPE = frozenset(
    "Cast CastLike ConstantOfShape CumSum EyeLike MeanVarianceNormalization Range".split()
)
# Type parameters that the schema leaves free, but that ONNX Runtime ties to the output's type.
TIED_TYPES = {"Attention": ("T2", "U"), "RMSNormalization": ("T",)}


def retypable(node: ir.Node, opset: int, dtype: str) -> tuple[list[int], list[ir.Value]] | None:
    """Return the input positions and outputs that change if the node computes in `dtype`.

    Return None if the node cannot compute in that type.
    """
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
    numeric = [n for n, v in enumerate(node.inputs) if v and v.dtype != ir.DataType.BOOL]
    inputs = [n for n in numeric if shares(schema.inputs, n)]
    outputs = [v for n, v in enumerate(node.outputs) if v.name and shares(schema.outputs, n)]
    return (inputs, outputs) if inputs and outputs else None
