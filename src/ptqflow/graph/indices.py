"""Find the outputs that hold indices, such as classes or tokens, and not amounts."""

import onnx_ir as ir

from ptqflow.graph import edit, roles

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
LOOKUPS = ("Gather", "GatherElements", "ArrayFeatureExtractor")
PASSING_ON = ("Add", "Cast", "Clip", "Concat", "Identity", "Max", "Min", "Sub", "Where")
COUNTING = ("CumSum", "ReduceSum")


def index_outputs(graph: ir.Graph) -> set[str]:
    return {edit.name(value) for value in graph.outputs if _holds_indices(value, value)}


def _holds_indices(value: ir.Value, output: ir.Value) -> bool:
    """Indices stay what they are when they are moved, cast, offset, or looked up among labels."""
    node = value.producer()
    kind = node.op_type if node is not None else None
    is_choice = kind in ("ArgMax", "ArgMin") or (kind, value.index()) == ("TopK", 1)
    if is_choice or value.dtype == ir.DataType.BOOL:
        return True
    if node is not None and kind in LOOKUPS and _is_constant(edit.operand(node)):
        return _holds_indices(edit.operand(node, 1), output)
    if node is not None and (kind in PASSING_ON or roles.moves_values(node)):
        sources = (source for source in roles.data_operands(node) if not _is_constant(source))
        return all(_holds_indices(source, output) for source in sources)
    # The integers of other operators, such as a Loop or a tree ensemble, are indices or counts.
    return value.dtype in INDEX_TYPES and output.dtype in INDEX_TYPES and kind not in COUNTING


def _is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None
