"""Find the outputs that hold indices, such as classes or tokens, and not amounts."""

import onnx_ir as ir

from ptqflow.graph import edit, roles

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
LOOKUPS = ("Gather", "GatherElements", "ArrayFeatureExtractor")


def index_outputs(graph: ir.Graph) -> set[str]:
    return {edit.name(value) for value in graph.outputs if _holds_indices(value)}


def _holds_indices(output: ir.Value) -> bool:
    """Indices stay what they are when they are moved, cast, or looked up in a table of labels."""
    value, is_cast = output, False
    while (node := value.producer()) is not None:
        if node.op_type in ("ArgMax", "ArgMin") or (node.op_type, value.index()) == ("TopK", 1):
            return True
        if node.op_type in LOOKUPS and _is_constant(edit.operand(node)):
            value = edit.operand(node, 1)
        elif node.op_type in ("Cast", "Concat", "Identity") or roles.moves_values(node):
            value, is_cast = edit.operand(node), is_cast or node.op_type == "Cast"
        else:
            break
    # A cast from anything else may be an amount, such as a pixel's level.
    return output.dtype in INDEX_TYPES and (not is_cast or value.dtype in INDEX_TYPES)


def _is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None
